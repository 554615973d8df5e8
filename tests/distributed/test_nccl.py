"""The transport for GPUs, run over gloo on streams that are late, equals one plain process."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.distributed.members import Members
from autopar.distributed.transport.channel import FlatBuffer, drive, even_spans
from autopar.distributed.transport.nccl import NcclTransport
from autopar.torch_compat.distributed import process_groups
from tests.oracle import assert_close, assert_equals_plain, train, whole_state
from tests.ranks import on_ranks
from tests.runtime.fake_device import fake_device
from tests.runtime.stack import Stack, batches

SMALL = dict(grad_bucket_mb=0.0004, param_bucket_mb=0.0004)


def assert_one_order(device):
    """Any two ranks issue the collectives that they share in the same order, across all communicators."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, device.issued)
    for other, theirs in enumerate(everyone):
        shared = [call for call in device.issued if other in call[2]]
        assert shared and shared == [call for call in theirs if dist.get_rank() in call[2]]


@pytest.mark.slow
@on_ranks(3)
def test_every_stage_and_partition_with_uneven_rows(rank):
    strategies = [
        dict(zero=0, grad_bucket_mb=0.0004),
        dict(zero=1, **SMALL),
        dict(zero=1, partition="use_order"),
        dict(zero=2, grad_streams=2, param_streams=2, **SMALL),
        dict(zero=2, partition="greedy_even", **SMALL),
        dict(zero=3, grad_bucket_mb=1e-6, param_bucket_mb=1e-6),  # single tensors, some of which divide evenly
        dict(zero=3, partition="greedy_even"),
        dict(zero=3, partition="use_order", overlap=False, **SMALL),
    ]
    with fake_device() as device:
        assert_equals_plain(rank, 3, Stack, batches, strategies, steps=2)
    assert_one_order(device)


@pytest.mark.slow
@on_ranks(4)
def test_replicas_and_nodes(rank):
    strategies = [
        dict(zero=3, shard_degree=2, **SMALL),
        dict(zero=2, hierarchical=2, **SMALL),
        dict(zero=0, hierarchical=3),
    ]
    with fake_device() as device:
        assert_equals_plain(rank, 4, Stack, batches, strategies, steps=2)
    assert_one_order(device)


@on_ranks(2)
def test_a_narrow_wire_equals_the_cpu_transport(rank):
    """Halving is exact, so with two ranks both round in the same places, but for one rounding of the sum."""

    def trained(strategy):
        torch.manual_seed(0)
        model = autopar.compile(Stack(), strategy)
        before = whole_state(model)
        train(model, batches, rank, lambda parameters: torch.optim.SGD(parameters, lr=1), steps=1)
        return {name: tensor - before[name] for name, tensor in whole_state(model).items()}

    for zero, partition in (1, "rows"), (2, "greedy_even"), (3, "rows"):
        strategy = dict(zero=zero, partition=partition, compute_dtype="bfloat16", reduce_dtype="bfloat16")
        expected = trained(strategy)
        with fake_device():
            found = trained(strategy)
        torch.testing.assert_close(found, expected, rtol=2**-8, atol=1e-6)


@on_ranks(2)
def test_communicators_last_until_every_rank_has_dropped_their_model(rank):
    def compiled():
        torch.manual_seed(0)
        return autopar.compile(Stack(1), dict(zero=1))

    def names():
        return {group.group_name for group in process_groups() if group is not dist.group.WORLD}

    with fake_device():
        kept = compiled()
        of_kept = names()
        other = compiled()
        of_other = names() - of_kept
        if rank:
            del other
        compiled()
        assert of_other and of_other < names()
        other = None
        last = compiled()
        assert of_kept < names() and len(names()) == 2 * len(of_kept) and not of_other & names()
        assert_close(train(kept, batches, rank, steps=2), train(last, batches, rank, steps=2))


@on_ranks(1)
def test_communicators_are_aborted_all_at_once(rank):
    """Under NCCL an abort does not return while another communicator's kernel waits for a peer."""
    transport, together, aborted = (
        NcclTransport(torch.device("cpu"), 60, Members(), "test"),
        threading.Barrier(3, timeout=10),
        [],
    )
    groups = {stream: SimpleNamespace(abort=lambda: aborted.append(together.wait())) for stream in "abc"}
    transport._groups = groups
    transport.abort()
    assert sorted(aborted) == [0, 1, 2]


@pytest.mark.parametrize("rows", [True, False])
@on_ranks(2)
def test_types_that_nccl_lacks(rank, rows):
    transport = NcclTransport(torch.device("cpu"), 60, Members(), "test")
    transport.prepare("side", [(0, 1)])
    channel, spans = transport.channel("side", (0, 1)), even_spans(5, 2)
    numbers = torch.full((5,), rank + 1, dtype=torch.int16)
    drive(channel.gather([FlatBuffer(numbers, spans)], rows=rows))
    assert numbers.tolist() == [1, 1, 1, 2, 2]
    terms = torch.full((5,), complex(rank, 2 * rank))
    mean = torch.empty_like(terms[spans[rank]])
    drive(channel.reduce([FlatBuffer(terms, spans)], [mean], 2, rows=rows))
    assert mean.tolist() == [0.5 + 1j] * (3 - rank)
