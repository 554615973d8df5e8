"""Edits of weights and gradients that differ between ranks give DDP's result, or an error on every rank."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.cases.scripts import Net
from tests.models import features, seeded
from tests.oracle import assert_equals_ddp, sgd, whole_state
from tests.ranks import on_ranks

SHARDED = [dict(zero=1), dict(zero=2, partition="greedy_even"), dict(zero=3), dict(pipeline=2)]


def _batch(step, rank):
    return features(step, rank, rows=3 + step % 3)


def _noise(like, *seed):
    return 0.01 * torch.randn(like.shape, generator=seeded(*seed))


def _editing(edit, when, shapes=3):
    """A loop that calls `edit(parameter, rank, step)` on each parameter of a layer, at one point of each step."""

    def script(model, module, rank):
        optimizer = sgd(module.parameters())

        def reach(point, step):
            with torch.no_grad():
                for parameter in module.layers[1].parameters() if point == when else ():
                    edit(parameter, rank, step)

        for step in range(3):
            model(**features(step, rank, rows=3 + step % shapes)).backward()
            reach("between backwards", step)
            model(**features(step + 3, rank, rows=3 + step % shapes)).backward()
            reach("before the step", step)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
            reach("after the step", step)

    return script


def _assign(p, rank, step):
    p.grad = torch.empty(p.shape).copy_(p.grad) + _noise(p, step, rank)


@pytest.mark.slow
@on_ranks(2)
def test_a_term_that_a_rank_puts_in_grad_is_averaged_by_the_next_backward(rank):
    through_data = _editing(lambda p, rank, step: p.grad.data.add_(_noise(p, step, rank)), "between backwards")
    assert_equals_ddp(rank, Net, through_data, [dict(zero=0)])
    assert_equals_ddp(rank, Net, _editing(_assign, "between backwards"), [dict(zero=0), *SHARDED])


@pytest.mark.slow
@pytest.mark.parametrize("accumulates", [False, True])
@on_ranks(2)
def test_gradients_stay_views_of_the_scripts_flat_buffer(rank, accumulates):
    def script(model, module, rank):
        parameters, seen = list(module.parameters()), []
        optimizer, flat = sgd(parameters), torch.zeros(sum(p.numel() for p in parameters))
        for parameter, view in zip(parameters, flat.split([p.numel() for p in parameters])):
            parameter.grad = view.view(parameter.shape)
        if rank and accumulates:
            parameters[0].register_hook(torch.clone)
        for step in range(3):
            with model.no_sync() if accumulates else contextlib.nullcontext():
                model(**_batch(step, rank)).backward()
            model(**_batch(step + 1, rank)).backward()
            seen.append(flat.mul_(0.5).clone())
            optimizer.step()
            flat.zero_()
        return seen

    assert_equals_ddp(rank, Net, script, [dict(zero=0), *SHARDED[: 3 if accumulates else 4]])


@on_ranks(2)
def test_a_sum_of_many_backwards_is_not_rounded_to_reduce_dtype(rank):
    model, batch = autopar.compile(Net(), dict(zero=0, reduce_dtype="bfloat16")), _batch(0, rank)
    model(**batch).backward()
    once = model.layers[0].weight.grad.clone()
    for _ in range(39):
        model(**batch).backward()
    torch.testing.assert_close(model.layers[0].weight.grad / 40, once, rtol=1e-5, atol=0)


@on_ranks(2)
def test_ranks_may_hold_their_parameters_in_different_orders_and_zero_gradients_twice(rank):
    def script(model, module, rank, foreach):
        parameters = list(module.parameters())[:: -1 if rank else 1]
        optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9, foreach=foreach)
        for step in range(2):
            model(**_batch(0, rank)).backward()
            for p in parameters:
                p.grad.mul_(torch.tensor(8 / p.numel()))
            optimizer.step()
            for _ in range(1 + rank * step):
                optimizer.zero_grad(set_to_none=False)

    for foreach in (False, True):
        assert_equals_ddp(rank, Net, functools.partial(script, foreach=foreach), SHARDED[::2])


@pytest.mark.parametrize("zero", [1, 3])
@on_ranks(2)
def test_a_meta_model_may_be_filled_from_each_ranks_own_seed(rank, zero):
    with torch.device("meta"):
        model = Net()
    autopar.compile(model, dict(zero=zero))
    torch.manual_seed(rank)
    torch.nn.init.normal_(model.layers[1].weight, 0, 3)
    losses = [torch.zeros(()), torch.zeros(())]
    dist.all_gather(losses, model(**_batch(0, 0)).detach())
    assert losses[0] == losses[1]
    assert float(whole_state(model)["layers.1.weight"].std()) == pytest.approx(3, rel=0.1)


@on_ranks(2)
def test_a_checkpoint_replaces_edits_that_nothing_has_read(rank, tmp_path):
    model = autopar.compile(Net(), dict(zero=1))
    saved = whole_state(model)
    autopar.save(tmp_path, model)
    model.layers[1].weight.data.add_(_noise(model.layers[1].weight, 0, rank))
    autopar.load(tmp_path, model)
    torch.testing.assert_close(whole_state(model), saved, rtol=0, atol=0)


def _draw(p, rank, step):
    torch.manual_seed(step)
    p[:1].normal_(std=0.1)


ALIKE = [
    (lambda p, rank, step: p.grad.add_(_noise(p, step, 0)).mul_(torch.tensor(0.5)), "between backwards"),
    (lambda p, rank, step: p.grad.add_(_noise(p, step, 0) * (1 + 2e-7 * rank)), "before the step"),
    (lambda p, rank, step: rank or p.detach().clone(), "after the step"),
    (_draw, "after the step"),
]


@pytest.mark.slow
@on_ranks(2)
def test_edits_that_differ_by_rounding_at_most_are_kept(rank):
    for edit, when in ALIKE:
        assert_equals_ddp(rank, Net, _editing(edit, when), SHARDED[::2] if when == "after the step" else SHARDED[1::2])


def _scale_and_sum(p, rank, step):
    dist.all_reduce(p.grad.mul_((1 + rank) / 3))


def _broadcast_an_edit(p, rank, step):
    dist.broadcast(p.data if rank else p.data.add_(0.01), 0)


def _average_own_weights(p, rank, step):
    dist.all_reduce(half := p.add_(_noise(p, step, rank)) / 2)
    p.copy_(half)


def _restore_own_best(p, rank, step):
    if step == rank:
        p.best = p.detach().clone()
    if step == 2:
        p.copy_(p.best)


def _clamp(p, rank, step):
    p.grad.clamp_(max=_noise(p, step, rank).index_fill_(0, torch.tensor(0), torch.inf))


OWN = {
    "a dropped gradient": (lambda p, rank, step: rank and setattr(p, "grad", None), "between backwards"),
    "zeros": (lambda p, rank, step: rank and setattr(p, "grad", torch.zeros_like(p)), "before the step"),
    "a bound that is partly infinite": (_clamp, "before the step"),
    "weights read in between": (_average_own_weights, "after the step"),
    "a copy from another step": (_restore_own_best, "after the step"),
    "a number": (lambda p, rank, step: p.grad.mul_(1 + rank), "before the step"),
    "a new gradient": (lambda p, rank, step: setattr(p, "grad", p.grad / torch.tensor(1.0 + rank)), "before the step"),
    "a tensor": (lambda p, rank, step: p.grad.add_(_noise(p, step, rank)), "between backwards"),
    "a whole gradient": (_assign, "before the step"),
    "before a collective": (_scale_and_sum, "before the step"),
    "a draw": (lambda p, rank, step: p.normal_(generator=seeded(step, rank)), "after the step"),
    "another row": (lambda p, rank, step: p[rank].zero_(), "after the step"),
    "noise on weights": (lambda p, rank, step: p.add_(_noise(p, step, rank)), "after the step"),
}


@pytest.mark.slow
@on_ranks(2)
def test_a_ranks_own_edit_of_a_sharded_tensor_is_refused(rank):
    for index, (name, (edit, when)) in enumerate(OWN.items()):
        for strategy in (SHARDED[0], SHARDED[1 + index % 3]):
            model = autopar.compile(Net(), strategy)
            with pytest.raises(autopar.Error, match="not made the same edits"):
                _editing(edit, when, shapes=1)(model, model, rank)
                whole_state(model)
                pytest.fail(f"{name} is not refused under {strategy}")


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
