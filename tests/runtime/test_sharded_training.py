"""Optimizers, clipping, loss scaling and regularisers on sharded parameters give one plain process's results."""

import inspect
import math

import pytest
import torch
import torch.distributed as dist
from torch import optim

from autopar.runtime.sharded import ShardedTensor, clip_grad_norm_, shard_state
from tests.ranks import run

from .sharded_models import (
    Weights,
    assert_part,
    assert_same,
    give_gradients,
    pair,
    run_placed,
    shard,
)

OPTIONS = {
    optim.SGD: {"momentum": 0.9, "nesterov": True},
    optim.Adam: {"amsgrad": True, "maximize": True},
    optim.RMSprop: {"centered": True, "momentum": 0.5},
    optim.ASGD: {"t0": 0},
}


def optimizer_variants():
    for kind in vars(optim).values():
        if not isinstance(kind, type) or kind in (optim.Optimizer, optim.LBFGS, optim.SparseAdam):
            continue
        accepted = inspect.signature(kind).parameters
        options = {"lr": 0.05} | OPTIONS.get(kind, {}) | ({"weight_decay": 0.1} if "weight_decay" in accepted else {})
        yield kind, options
        yield from ((kind, options | {mode: True}) for mode in ("foreach", "fused") if mode in accepted)


def build(kind, model, options):
    return kind([p for p in model.parameters() if kind is not optim.Muon or p.dim() == 2], **options)


def step(models, optimizers, seeds):
    for seed in seeds:
        for model, optimizer in zip(models, optimizers):
            give_gradients(model, seed)
            optimizer.step()


def _optimizers(placement):
    replica = placement == "owners"  # a step must never leave a wrong replica marked fresh
    for kind, options in optimizer_variants():
        note = f"{kind.__name__} {options}"
        plain, sharded = models = pair(placement, replica=replica)
        expected, optimizer = optimizers = [build(kind, model, options) for model in models]
        step(models, optimizers, range(2))
        resumed = build(kind, sharded, options)
        resumed.load_state_dict(optimizer.state_dict())
        step(models, [expected, resumed], [2])
        assert_same(plain, sharded, note)
        if kind is optim.Muon and placement in ("owners", "stages"):
            assert sharded.tall.shard_group.collectives == 3 * 3  # a norm for each matrix and step; nothing is gathered
        elif kind is optim.Rprop:  # torch reads a scalar parameter's mask as a Python bool
            before = sharded.tall.shard_group.collectives
            sharded.scalar.grad = plain.scalar.grad = None
            expected.step(), resumed.step()
            assert sharded.tall.shard_group.collectives == before
        elif kind not in (optim.Muon, optim.Adafactor):
            assert sharded.tall.shard_group.collectives == 0, note
        for reference, parameter in zip(plain.parameters(), sharded.parameters()):
            for name, value in resumed.state[parameter].items():
                if parameter.dim() and value.shape == parameter.shape and name not in ("row_var", "col_var"):
                    assert_part(value, expected.state[reference][name], f"{note} {name}")


@pytest.mark.slow
def test_every_stock_optimizer_steps_and_resumes_with_sharded_state():
    run_placed(3, _optimizers)


def _whole_state(placement):
    for options in ({}, {"foreach": True}, {"fused": True}):
        plain, sharded = models = Weights(), Weights()
        optimizers = [optim.Adagrad(model.parameters(), initial_accumulator_value=0.1, **options) for model in models]
        shard(sharded, placement)
        step(models, optimizers, [0])
        torch.testing.assert_close(optimizers[1].state_dict()["state"], optimizers[0].state_dict()["state"])
        shard_state(optimizers[1])
        step(models, optimizers, [1])
        assert_same(plain, sharded, options)
        assert_part(optimizers[1].state[sharded.tall]["sum"], optimizers[0].state[plain.tall]["sum"])

    plain, sharded = models = pair(placement)
    for model in models:
        optimizer = optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = sum((p - 1).pow(2).sum() for p in model.parameters())
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_same(plain, sharded, "LBFGS")


def test_adagrad_built_before_conversion_and_lbfgs():
    run_placed(3, _whole_state)


def _clipping(placement):
    plain, sharded = models = pair(placement)
    extras = [torch.nn.Parameter(torch.ones(3)) for _ in models]
    for order in (2, math.inf, 1, 3.5, 0, -math.inf):
        for foreach in (False, True, "ours"):
            for model, extra in zip(models, extras):
                give_gradients(model, 0)
                extra.grad = torch.full((3,), 2.0)
            expected = torch.nn.utils.clip_grad_norm_([*plain.parameters(), extras[0]], 0.5, order)
            before, parameters = sharded.tall.shard_group.collectives, [*sharded.parameters(), extras[1]]
            if foreach == "ours":
                norm = clip_grad_norm_(iter(parameters), 0.5, order)
            else:
                norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5, order, foreach=foreach)
            assert not foreach or sharded.tall.shard_group.collectives == before + 1
            assert type(norm) is torch.Tensor
            torch.testing.assert_close(norm, expected)
            torch.testing.assert_close(extras[1].grad, extras[0].grad)
            assert_same(plain, sharded, f"{order} {foreach}", gradients=True)
    for order in (2, math.inf):
        give_gradients(sharded, 0)
        sharded.vector.grad[4] = math.nan
        assert clip_grad_norm_(sharded.parameters(), 1, order).isnan()


def test_clipping_uses_the_global_norm():
    run_placed(3, _clipping)


def _loss_scaling(placement):
    for fused in (False, True):
        plain, sharded = models = pair(placement)
        for model in models:
            optimizer, scaler = optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 64.0)
            for seed in range(3):
                scaler.scale(torch.ones(()))
                give_gradients(model, seed, scaler.get_scale())
                if seed == 1:
                    model.vector.grad[0] = math.inf
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 32 and optimizer.state[model.row]["step"] == 2
        assert_same(plain, sharded, f"fused={fused}")


def test_an_overflow_in_one_part_makes_all_ranks_skip():
    run_placed(3, _loss_scaling)


REGULARISERS = [
    lambda p: p.pow(2).sum(),
    lambda p: p.norm(),
    lambda p: p.abs().mean(),
    lambda p: p.sum(),
    lambda p: p.max() + p.view(-1).norm(1),
    lambda p: (p - torch.ones(p.shape)).square().sum(),
]


def _regularisers(placement):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    plain, sharded = models = pair(placement, replica=placement == "rows")
    for index, regulariser in enumerate(REGULARISERS):
        losses = [0.1 * sum(regulariser(p) for p in model.parameters()) for model in models]
        torch.testing.assert_close(losses[1], losses[0])
        for model, loss in zip(models, losses):
            model.zero_grad(set_to_none=index != 1)
            loss.backward()
        assert_same(plain, sharded, f"regulariser {index}", gradients=True)
    # DDP averages what each rank makes of the term.
    for model, weight in zip(models, [(world_size - 1) / 2, rank]):
        (weight * sum(p.pow(2).sum() for p in model.parameters())).backward()
    assert_same(plain, sharded, "weighted by rank", gradients=True)


def test_regularisers_give_sharded_gradients():
    run_placed(3, _regularisers)


def test_training_on_stages_of_rows():
    run_placed(4, _optimizers, _clipping, _loss_scaling, _regularisers)


def _accumulation(rank, world_size):
    parameter, buffers = pair("rows")[1].tall, []

    class Deliver(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return torch.zeros(())

        @staticmethod
        def backward(ctx, _):
            buffers.append(torch.ones_like(parameter.local))
            return ShardedTensor(buffers[-1], parameter.placed, parameter.shard_group)

    for total in (1, 2):
        Deliver.apply(parameter).backward()
        assert parameter.grad.local is buffers[0] and (buffers[0] == total).all()
    assert parameter.shard_group.collectives == 0


def test_autograd_takes_over_a_gradient_and_adds_to_it_in_place():
    run(3, _accumulation)
