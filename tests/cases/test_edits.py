"""Edits of weights and gradients that differ between ranks give DDP's result, or an error on every rank."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.cases.scripts import Net
from tests.models import features, seeded
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks

SHARDED = [dict(zero=1), dict(zero=2, partition="greedy_even"), dict(zero=3), dict(pipeline=2)]


def _batch(step, rank):
    return features(step, rank, rows=3 + step % 3)


def _noise(like, *seed):
    return 0.01 * torch.randn(like.shape, generator=seeded(*seed))


def _editing(edit, when):
    """A loop that calls `edit(parameter, rank, step)` on each parameter of a layer, at one point of each step."""

    def script(model, module, rank):
        optimizer = sgd(module.parameters())

        def reach(point, step):
            with torch.no_grad():
                for parameter in module.layers[1].parameters() if point == when else ():
                    edit(parameter, rank, step)

        for step in range(3):
            model(**_batch(step, rank)).backward()
            reach("between backwards", step)
            model(**_batch(step + 1, rank)).backward()
            reach("before the step", step)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
            reach("after the step", step)

    return script


def _assign(p, rank, step):
    p.grad = torch.empty(p.shape).copy_(p.grad) + _noise(p, step, rank)


@on_ranks(2)
def test_a_term_that_a_rank_puts_in_grad_is_averaged_by_the_next_backward(rank):
    through_data = _editing(lambda p, rank, step: p.grad.data.add_(_noise(p, step, rank)), "between backwards")
    assert_equals_ddp(rank, Net, through_data, [dict(zero=0)])
    assert_equals_ddp(rank, Net, _editing(_assign, "between backwards"), [dict(zero=0), *SHARDED])


@pytest.mark.parametrize("accumulates", [False, True])
@on_ranks(2)
def test_gradients_stay_views_of_the_scripts_flat_buffer(rank, accumulates):
    def script(model, module, rank):
        parameters, seen = list(module.parameters()), []
        optimizer, flat = sgd(parameters), torch.zeros(sum(p.numel() for p in parameters))
        for parameter, view in zip(parameters, flat.split([p.numel() for p in parameters])):
            parameter.grad = view.view(parameter.shape)
        for step in range(3):
            with model.no_sync() if accumulates else contextlib.nullcontext():
                model(**_batch(step, rank)).backward()
            model(**_batch(step + 1, rank)).backward()
            seen.append(flat.mul_(0.5).clone())
            optimizer.step()
            flat.zero_()
        return seen

    assert_equals_ddp(rank, Net, script, [dict(zero=0), *SHARDED[: 3 if accumulates else 4]])


def _draw(p, rank, step):
    torch.manual_seed(step)
    p[:1].normal_(std=0.1)


ALIKE = [
    (lambda p, rank, step: p.grad.add_(_noise(p, step, 0)).mul_(torch.tensor(0.5)), "between backwards"),
    (lambda p, rank, step: p.grad.add_(_noise(p, step, 0) * (1 + 2e-7 * rank)), "before the step"),
    (lambda p, rank, step: rank or p.detach().clone(), "after the step"),
    (_draw, "after the step"),
]


@on_ranks(2)
def test_edits_that_differ_by_rounding_at_most_are_kept(rank):
    for edit, when in ALIKE:
        assert_equals_ddp(rank, Net, _editing(edit, when), SHARDED)


def _scale_and_sum(p, rank, step):
    dist.all_reduce(p.grad.mul_((1 + rank) / 3))


def _broadcast_an_edit(p, rank, step):
    dist.broadcast(p.data if rank else p.data.add_(0.01), 0)


OWN = {
    "a number": (lambda p, rank, step: p.grad.mul_(1 + rank), "before the step"),
    "a new gradient": (lambda p, rank, step: setattr(p, "grad", p.grad / torch.tensor(1.0 + rank)), "before the step"),
    "a tensor": (lambda p, rank, step: p.grad.add_(_noise(p, step, rank)), "between backwards"),
    "a whole gradient": (_assign, "before the step"),
    "before a collective": (_scale_and_sum, "before the step"),
    "a draw": (lambda p, rank, step: p.normal_(generator=seeded(step, rank)), "after the step"),
    "another row": (lambda p, rank, step: p[rank].zero_(), "after the step"),
    "noise on weights": (lambda p, rank, step: p.add_(_noise(p, step, rank)), "after the step"),
}


@on_ranks(2)
def test_a_ranks_own_edit_of_a_sharded_tensor_is_refused(rank):
    for edit, when in OWN.values():
        for strategy in SHARDED:
            model = autopar.compile(Net(), strategy)
            with pytest.raises(autopar.Error, match="not made the same edits"):
                _editing(edit, when)(model, model, rank)


@on_ranks(2)
def test_an_edit_that_one_rank_broadcasts_needs_that_ranks_whole_weight(rank):
    script = _editing(_broadcast_an_edit, "after the step")
    assert_equals_ddp(rank, Net, script, SHARDED[:2])
    for strategy in SHARDED[2:]:
        model = autopar.compile(Net(), strategy)
        with pytest.raises(autopar.Error, match="not made the same edits"):
            script(model, model, rank)


@pytest.mark.parametrize("zero", [1, 3])
@on_ranks(2)
def test_weights_that_ranks_have_edited_differently_are_not_saved(rank, zero, tmp_path):
    model = autopar.compile(Net(), dict(zero=zero))
    model.layers[0].bias.data.add_(rank)
    with pytest.raises(autopar.Error, match="not made the same edits"):
        autopar.save(tmp_path / "step", model)
    assert not (tmp_path / "step").exists()

    model = autopar.compile(Net(), dict(zero=zero))
    with pytest.raises(autopar.Error, match="not made the same edits"):
        with autopar.unsharded(model):
            model.layers[0].bias.data.add_(rank)
        model(**_batch(0, rank))


@on_ranks(2)
def test_weights_may_trade_their_data_but_not_share_it(rank):
    def make():
        module = Net()
        module.layers[1], module.layers[2] = torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)
        return module

    def script(model, module, rank):
        optimizer, first, second = sgd(module.parameters()), module.layers[0].bias, module.layers[1].bias
        for step in range(3):
            model(**_batch(step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
            first.data, second.data = second.data, first.data

    model = assert_equals_ddp(rank, make, script, SHARDED[::2])
    model.layers[0].bias.data = model.layers[1].bias.data
    with pytest.raises(autopar.UsageError, match=r"layers.0.bias and layers.1.bias were tied"):
        model(**_batch(0, rank))
