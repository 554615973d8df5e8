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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def in_epochs(counts, optimizer, blocks, accumulate=1, clears=False, schedules=False):
    """Two epochs, in one join or in one each."""

    def script(model, module, rank):
        stepper = optimizer(module.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.7 if schedules else 1)
        with model.join() if blocks == 1 else contextlib.nullcontext():
            for _ in range(2):
                with model.join() if blocks == 2 else contextlib.nullcontext():
                    for step in range(counts[rank]):
                        model(**rows(step, rank)).backward()
                        if (step + 1) % accumulate == 0:
                            stepper.step()
                            schedule.step()
                            stepper.zero_grad()
                if clears:
                    stepper.zero_grad(set_to_none=False)

    return script


def stateless(parameters):
    return torch.optim.SGD(parameters, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "message", "way_out"),
    [
        (dict(counts=[1, 3], optimizer=adamw), "one join around all the training", dict(blocks=1)),
        (dict(counts=[1, 3], optimizer=stateless, schedules=True), "a scheduler", dict(blocks=1)),
        (dict(counts=[2, 5], optimizer=stateless, accumulate=2), "Call zero_grad", dict(blocks=2, clears=True)),
        (dict(counts=[3, 6], optimizer=stateless, accumulate=2), "Call zero_grad", dict(blocks=2, clears=True)),
    ],
)
@on_ranks(2)
def test_what_ddps_ranks_would_carry_apart_into_the_next_epoch_is_kept_or_refused(rank, case, message, way_out):
    assert_equals_ddp(rank, make, in_epochs(**case, blocks=2), STAGES[:1])
    assert_equals_ddp(rank, make, in_epochs(**case, **way_out), [STAGES[1], STAGES[3]])
    with pytest.raises(autopar.Error, match=message):
        in_epochs(**case, blocks=2)(*[autopar.compile(make(), STAGES[3])] * 2, rank)


@on_ranks(2)
def test_another_sharded_model_in_the_block_raises_on_all(rank):
    model, teacher = (autopar.compile(make(), STAGES[3]) for _ in range(2))
    with pytest.raises(autopar.UsageError, match="only one model's join"), model.join(), teacher.join():
        pass
    with pytest.raises(autopar.UsageError, match="another model under zero=3"), model.join():
        for step in range(1 + rank):
            with torch.no_grad():
                teacher(**rows(step, rank))
            model(**rows(step, rank)).backward()


@on_ranks(2)
def test_a_moving_average_of_large_weights_goes_on(rank):
    def script(model, module, rank):
        optimizer, average = sgd(module.parameters()), torch.zeros(1000, 8)
        with model.join():
            for step in range(1 + 2 * rank):
                model(rows(step, rank)["x"]).square().mean().backward()
                optimizer.step()
                average.lerp_(module.weight.detach(), 0.5)
        return average

    assert_equals_ddp(rank, functools.partial(nn.Linear, 8, 1000), script, STAGES[3:])
