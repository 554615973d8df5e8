"""Returned tensors are related to each other as they are in eager code."""

import pytest
import torch

import autopar
from tests.cases.scripts import Net
from tests.models import features
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks

STAGES = [dict(zero=0), dict(zero=3, recompute="full")]
EAGER = [dict(zero=2, opaque=[""]), dict(zero=0, opaque=["layers.1"])]


class _Pair(torch.nn.Linear):
    def forward(self, x):
        inner = super().forward(x).tanh()
        return inner, inner.square() + inner


class Features(Net):
    """Each output is computed from those after it."""

    def __init__(self):
        super().__init__()
        self.layers[1] = _Pair(32, 50)

    def forward(self, x):
        first = self.layers[0](x)
        first[:, :4] *= 2  # the graph is rewritten to be rid of this
        second, third = self.layers[1](first)
        return self.layers[2](third).square().mean() + first.mean(), third, second, first


def _script(step_with):
    """`step_with(outputs, step, rank)` runs backward. DDP's wrapper copies outputs if it looks for unused weights."""

    def script(model, module, rank):
        model = module if model is module else torch.nn.parallel.DistributedDataParallel(module)
        optimizer, seen = sgd(module.parameters()), []
        for step in range(3):
            seen.append(step_with(model(**features(step, rank, rows=3 + step)), step, rank))
            optimizer.step()
            optimizer.zero_grad()
        return seen

    return script


def _hook_and_retain(outputs, step, rank):
    (loss, third, second, first), seen = outputs, []
    if rank == step % 2:
        first.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.002, 0.002))
        second.register_hook(lambda gradient: gradient * 3)
        third.register_hook(seen.append).remove()
    first.retain_grad(), second.retain_grad()
    (loss + step * first.square().mean()).backward(retain_graph=step == 2)
    if step == 2:
        seen.append(first.grad.clone())
    return seen, first.grad, second.grad


@pytest.mark.slow
@pytest.mark.parametrize("strategies", [STAGES, EAGER], ids=["compiled", "eager"])
@on_ranks(2)
def test_hooks_and_retain_grad_see_the_gradient_from_inside_the_model(rank, strategies):
    assert_equals_ddp(rank, Features, _script(_hook_and_retain), strategies, opaque=strategies == EAGER)


def _ask(outputs, step, rank):
    (loss, third, second, first), seen = outputs, []
    second.register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
    total = loss + second.mean() + first.square().mean()
    seen += torch.autograd.grad(total, [[first], [third, first], [second]][step], retain_graph=True)
    seen += torch.autograd.grad(third.sum(), first, retain_graph=True)
    total.backward()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("strategies", [STAGES, EAGER], ids=["compiled", "eager"])
@on_ranks(2)
def test_autograd_grad_with_respect_to_outputs(rank, strategies):
    assert_equals_ddp(rank, Features, _script(_ask), strategies, opaque=strategies == EAGER)


@on_ranks(2)
def test_autograd_grad_with_respect_to_an_output_and_an_input(rank):
    def script(model, module, rank):
        x = features(0, rank)["x"].requires_grad_()
        loss, _, second, first = module(x)
        first.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
        return torch.autograd.grad(loss + second.mean(), [second, x])

    assert_equals_ddp(rank, Features, script, STAGES)


class Aliases(Net):
    def forward(self, x):
        hidden = self.layers[1](self.layers[0](x).tanh())
        out = self.layers[2](hidden.tanh())
        return out, out, out[1:].t(), hidden[:, :30], hidden[:, 20:]


def _edit(outputs, step, rank):
    out, again, turned, left, right = outputs
    assert out is again
    out.register_hook(lambda gradient: gradient * 0.1)
    out /= 2
    turned[0] *= 3
    left.mul_(step)
    (again.square().mean() + turned.mean() + right.square().mean()).backward()


@on_ranks(2)
def test_edits_reach_the_same_tensor_and_its_views(rank):
    assert_equals_ddp(rank, Aliases, _script(_edit), STAGES)


@on_ranks(1)
def test_an_edit_that_autograd_would_miss_is_refused(rank):
    model = autopar.compile(Aliases(), dict(zero=0, opaque=[""]))
    with pytest.warns(autopar.OpaqueWarning), pytest.raises(autopar.UsageError, match="share memory"):
        _edit(model(**features(0, 0)), 2, 0)


@on_ranks(2)
def test_a_pipeline_refuses_to_show_an_outputs_gradient(rank):
    class Named(Features):
        def forward(self, x):
            loss, third, *_ = super().forward(x)
            return dict(loss=loss, again=loss, third=third)

    model = autopar.compile(Named(), dict(pipeline=2, microbatches=2, outputs=["third"]))
    for watch in (torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(torch.clone)):
        output = model(**features(0, rank))
        assert output["loss"] is output["again"]
        if rank:
            watch(output["third"])
        with pytest.raises(autopar.UsageError, match=r"On rank 1, .* 'third'"):
            output["loss"].backward()
    output = model(**features(0, rank))
    with pytest.raises(autopar.Error, match="'third'"):
        torch.autograd.grad(output["loss"] + output["third"].sum(), output["third"])
