"""`process_group=`, and a compiled model that is wrapped in DDP."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import autopar
from tests.eager.support import STAGES, Stack, eagerly, in_order, rows
from tests.oracle import assert_close, sgd, train, train_plain, whole_state
from tests.ranks import on_ranks
from tests.runtime.fake_device import fake_device

make = functools.partial(Stack, in_order, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(3)
def test_some_ranks_train_while_another_does_something_else(rank, tmp_path):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(autopar.UsageError, match="not in process_group"):
            autopar.compile(make(), {}, process_group=group)
        return
    losses, state = train_plain(make, rows, 2)
    strategies = [STAGES[0], STAGES[3], dict(pipeline=2), *eagerly(STAGES[3:])]
    for strategy, transport in [*((each, contextlib.nullcontext) for each in strategies), (STAGES[3], fake_device)]:
        torch.manual_seed(rank - 1)
        with transport():
            model = autopar.compile(make(), strategy, process_group=group)
            assert_close(train(model, rows, rank - 1), losses[rank - 1], strategy)
            assert_close(whole_state(model), state, strategy)

    model = autopar.compile(make(), STAGES[3], process_group=group)
    with autopar.trace(model, tmp_path / "trace.json"):
        train(model, rows, rank - 1, steps=1)
    state = whole_state(model)
    autopar.save(tmp_path / "run", model, extra=rank, wait=False).result()
    train(model, rows, rank - 1, steps=1)
    assert autopar.load(tmp_path / "run", model) == rank
    assert_close(whole_state(model), state)
    assert bool(autopar.state_dict(model)) == (rank == 1)


@pytest.mark.slow
@on_ranks(4)
def test_two_groups_train_a_model_each_with_an_automatic_strategy(rank):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]

    def batches(step, member):
        return rows(step + 10 * (rank % 2), member)

    losses, _ = train_plain(make, batches, 2)
    torch.manual_seed(rank // 2)
    model = autopar.compile(make(), "auto", example=batches(0, 0), process_group=group)
    assert_close(train(model, batches, rank // 2), losses[rank // 2])


@on_ranks(2)
def test_ddp_on_top_warns_once_and_stays_right(rank):
    losses, _ = train_plain(make, rows, 2)
    torch.manual_seed(0)
    wrapped = DistributedDataParallel(autopar.compile(make(), STAGES[3]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(train(wrapped, rows, rank, sgd), losses[rank])
    assert sum("all-reduces them again" in str(warning.message) for warning in caught) == 1
