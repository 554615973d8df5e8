"""`model.join()` against DDP's."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import autopar
from tests.eager.support import SMALL, STAGES, Block, Stack, eagerly, in_order, rows
from tests.oracle import adamw, assert_equals_ddp, sgd
from tests.ranks import on_ranks

make = functools.partial(Stack, in_order, 2)


def uneven(counts, optimizer=sgd, accumulate=1, no_sync=True, clip=None, to_none=True, **options):
    def script(model, module, rank):
        stepper, losses = optimizer(module.parameters()), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.7)
        with model.join(**options):
            for step in range(counts[rank]):
                last = (step + 1) % accumulate == 0
                with contextlib.nullcontext() if last or not no_sync else model.no_sync():
                    losses.append(model(**rows(step, rank)))
                    losses[-1].backward()
                if last:
                    if clip:
                        clip(model, module)
                    stepper.step()
                    schedule.step()
                    stepper.zero_grad(to_none)
        return [loss.detach() for loss in losses]

    return script


def torchs_clip(model, module):
    assert nn.utils.clip_grad_norm_(module.parameters(), 0.01) > 0.01


def own_clip(model, module):
    autopar.clip_grad_norm_(model, 0.01) if model is module else torchs_clip(model, module)


@on_ranks(3)
def test_ranks_may_run_out_at_different_steps(rank):
    strategies = [*STAGES, STAGES[3] | dict(partition="greedy_even"), *eagerly(STAGES[3:])]
    assert_equals_ddp(rank, make, uneven([2, 5, 3], clip=torchs_clip), strategies, opaque=True)


@pytest.mark.parametrize(
    "case",
    [
        dict(counts=[4, 1], optimizer=adamw, clip=own_clip, to_none=False),
        dict(counts=[0, 3]),
        dict(counts=[2, 6], accumulate=2),
        dict(counts=[2, 6], accumulate=2, no_sync=False),
        dict(counts=[2, 6], accumulate=2, no_sync=False, divide_by_initial_world_size=False),
    ],
)
@on_ranks(2)
def test_loops_equal_ddp(rank, case):
    assert_equals_ddp(rank, make, uneven(**case), [STAGES[0], STAGES[1], STAGES[3]])


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return super().forward(self.norm(x)) + self.norm.running_mean.clone()


@pytest.mark.parametrize("counts", [[2, 4], [4, 2]])
@on_ranks(2)
def test_buffers_follow_the_last_rank_that_trains(rank, counts):
    assert_equals_ddp(rank, functools.partial(Stack, in_order, 2, Normed), uneven(counts), [STAGES[1], STAGES[3]])


@on_ranks(2)
def test_a_second_epoch_follows(rank):
    def script(model, module, rank):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for counts in ([1, 3], [3, 2]):
            with model.join():
                for step in range(counts[rank]):
                    optimizer.zero_grad()
                    model(**rows(step, rank)).backward()
                    optimizer.step()

    assert_equals_ddp(rank, make, script, STAGES)


@on_ranks(2)
def test_a_rank_that_ends_inside_an_accumulation(rank):
    with pytest.raises(autopar.UsageError, match="Leave no_sync out, or train with zero=0 or 1"):
        uneven([3, 6], accumulate=2)(*[autopar.compile(make(), STAGES[3])] * 2, rank)
    assert_equals_ddp(rank, make, uneven([3, 6], accumulate=2), STAGES[:2])
    assert_equals_ddp(rank, make, uneven([3, 6], accumulate=2, no_sync=False), STAGES[3:])


@on_ranks(2)
def test_what_a_joined_rank_cannot_follow_raises_on_all(rank):
    def squares(model, module):
        sum(parameter.grad.square().sum() for parameter in module.parameters())

    with pytest.raises(autopar.UsageError, match="equally many batches"):
        uneven([1, 2], clip=squares)(*[autopar.compile(make(), STAGES[3])] * 2, rank)
    assert_equals_ddp(rank, make, uneven([2, 2], clip=squares), STAGES[3:])
    with pytest.raises(RuntimeError, match="run out of batches"):
        uneven([1, 2], throw_on_early_termination=True)(*[autopar.compile(make(), STAGES[3])] * 2, rank)
    with pytest.raises(autopar.UsageError, match="equally many batches"):
        uneven([1, 2])(*[autopar.compile(make(), dict(pipeline=2, **SMALL))] * 2, rank)
