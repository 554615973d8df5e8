"""What a script sees of its own rank's gradients, through hooks and under no_sync, is what it sees under DDP."""

import contextlib

import pytest
import torch

import autopar
from tests.cases.scripts import Net, TiedLM
from tests.models import features, tokens
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks

STAGES = [dict(zero=0), dict(zero=1), dict(zero=2, partition="greedy_even"), dict(zero=3, grad_bucket_mb=0.004)]


def _batch(step, rank):
    return features(step, rank, rows=3 + step % 3)


def _clamping(seen):
    def hook(gradient):
        seen.append(gradient.clone())
        return gradient.clamp(-0.002, 0.002)

    return hook


@pytest.mark.slow
@on_ranks(2)
def test_hooks_that_come_and_go_on_one_rank_see_its_whole_gradient_once(rank):
    def script(model, module, rank):
        optimizer, seen, handles = sgd(module.parameters()), [], []
        for step in range(4):
            if step == 1 and rank == 1:
                handles = [p.register_hook(_clamping(seen)) for p in module.layers[1].parameters()]
            if step == 2 and rank == 0:
                module.layers[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.mul_(2).clone()))
            for handle in handles if step == 3 else ():
                handle.remove()
            model(**_batch(step, rank)).backward()
            if step == 2:
                (model(**_batch(5, rank)) + model(**_batch(6, rank))).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 1)
        return sorted(seen, key=lambda gradient: gradient.shape)

    assert_equals_ddp(rank, Net, script, STAGES)


@pytest.mark.slow
@on_ranks(2)
def test_hooks_on_tied_weights_with_no_sync_and_a_regulariser(rank):
    def make():
        module = TiedLM()
        module.mix.weight.register_hook(lambda gradient: gradient * 0.1)
        return module

    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        if rank:
            module.embed.weight.register_hook(_clamping(seen))

        def penalty():
            return 0.01 * sum(p.square().sum() for p in module.parameters())

        for step in range(3):
            with model.no_sync():
                (model(**tokens(step, rank, length=6 + step))["loss"] + penalty()).backward()
                if step == 1:
                    penalty().backward()
            (model(**tokens(step + 5, rank))["loss"] + (1 + rank * step) * penalty()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen

    assert_equals_ddp(rank, make, script, STAGES)


@on_ranks(2)
def test_a_hook_on_the_node_that_accumulates_sees_this_ranks_gradient(rank):
    def hook(module):
        node = torch.autograd.graph.get_gradient_edge(module.layers[1].weight).node
        node.register_prehook(lambda gradients: (gradients[0].clamp(-0.002, 0.002),))
        return node

    def script(model, module, rank):
        optimizer, _kept = sgd(module.parameters()), hook(module)
        for step in range(3):
            model(**_batch(step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, Net, script, STAGES)
    _kept = hook(module := Net())
    with pytest.raises(autopar.Error, match="AccumulateGrad"):
        autopar.compile(module, dict(zero=1))


class _Optional(Net):
    def forward(self, x, deep):
        return super().forward(x) if deep else self.layers[0](x).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_a_hook_does_not_run_on_a_rank_that_skips_its_weight(rank):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        module.layers[2].weight.register_hook(_clamping(seen))
        for step in range(3):
            model(**_batch(step, rank), deep=step == rank).backward()
            seen.append(module.layers[2].weight.grad is None)
            optimizer.step()
            optimizer.zero_grad()
        return seen

    assert_equals_ddp(rank, _Optional, script, STAGES)


@on_ranks(2)
def test_autograd_grad_returns_the_gradient_of_this_rank(rank):
    def script(model, module, rank):
        return [torch.autograd.grad(module(**_batch(step, rank)), list(module.parameters())) for step in range(3)]

    assert_equals_ddp(rank, Net, script, STAGES)


@on_ranks(2)
def test_one_backward_for_calls_inside_and_outside_no_sync(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(3):
            with model.no_sync():
                first = model(**_batch(step, rank))
            (first + model(**_batch(step + 1, rank))).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, Net, script, STAGES)


@on_ranks(2)
def test_sharpness_aware_minimisation(rank):
    def script(model, module, rank):
        parameters, seen = list(module.parameters()), []
        optimizer = sgd(parameters)
        for step in range(3):
            with model.no_sync():
                model(**_batch(step, rank)).backward()
            with torch.no_grad():
                seen.append(norm := torch.stack([p.grad.norm() for p in parameters]).norm())
                before = [p.data.clone() for p in parameters]
                for p in parameters:
                    p.add_(p.grad * (0.5 / norm))
            optimizer.zero_grad(set_to_none=step == 0)
            model(**_batch(step, rank)).backward()
            for p, old in zip(parameters, before):
                p.data = old
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
        return seen

    assert_equals_ddp(rank, Net, script, STAGES[:2])
    model = autopar.compile(Net(), dict(zero=1, compute_dtype="bfloat16"))
    with pytest.raises(autopar.UsageError, match="as SAM does"):
        script(model, model, rank)


@on_ranks(2)
def test_reading_and_editing_a_gradient_that_is_partly_averaged(rank):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        for step in range(3):
            for part in range(4):
                with model.no_sync() if part in (1, 2) else contextlib.nullcontext():
                    model(**_batch(step + part, rank)).backward()
                if part == step:
                    seen.append([(p.grad.mul_(0.5) + torch.zeros(p.shape)).tolist() for p in module.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        return seen

    assert_equals_ddp(rank, Net, script, STAGES[:2])


@pytest.mark.parametrize("strategy", [dict(zero=2), dict(zero=3), dict(pipeline=2)], ids=str)
@on_ranks(2)
def test_a_gradient_that_is_not_this_ranks_own_cannot_be_read_under_no_sync(rank, strategy):
    def script(model, module, rank):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, foreach=True)
        for step, clear in enumerate([optimizer.zero_grad, module.zero_grad, lambda set_to_none: None]):
            with model.no_sync():
                model(**_batch(step, rank)).backward()
            weight = module.layers[0].weight
            for use in (weight.grad.norm, weight.grad.data.tolist, optimizer.step) if model is module else ():
                with pytest.raises(autopar.UsageError, match="no_sync"):
                    use()
            clear(set_to_none=False)
            model(**_batch(step + 1, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, Net, script, [strategy])


@on_ranks(2)
def test_a_step_in_a_hook_is_refused(rank):
    for strategy in STAGES[::3]:
        model = autopar.compile(Net(), strategy)
        optimizer = sgd([model.layers[0].bias])
        model.layers[0].bias.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
        with pytest.raises(autopar.UsageError, match="in a hook"):
            model(**_batch(0, rank)).backward()


@on_ranks(2)
def test_a_pipeline_refuses_on_all_ranks_a_hook_that_one_has(rank):
    model = autopar.compile(Net(), dict(pipeline=2))
    handle = model.layers[2].bias.register_hook(torch.clone) if rank else None
    with pytest.raises(autopar.UsageError, match=r"On rank 1, a hook .* layers.2.bias"):
        model(**_batch(0, rank)).backward()
    if handle:
        handle.remove()
    model(**_batch(0, rank)).backward()
    assert model.layers[2].bias.grad.any()


@on_ranks(2)
def test_a_hook_after_accumulation_does_not_run_for_an_unused_parameter(rank):
    def make():
        model = Net()
        model.spare = torch.nn.Parameter(torch.ones(3))
        return model

    def script(model, module, rank):
        seen = []
        for parameter in (module.spare, module.layers[0].bias):
            parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        model(**_batch(0, rank)).backward()
        return seen

    assert_equals_ddp(rank, make, script, [dict(zero=0), dict(zero=3)])
