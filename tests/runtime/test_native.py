"""The transport for GPUs, run over gloo on streams that are late, equals one plain process."""

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.comm.native import Native
from autopar.comm.transport import Spread, drive, even_spans
from tests.oracle import assert_equals_plain, train, whole_state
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


@pytest.mark.parametrize("rows", [True, False])
@on_ranks(2)
def test_types_that_nccl_lacks(rank, rows):
    transport = Native(torch.device("cpu"), 60)
    transport.prepare("lane", [(0, 1)])
    channel, spans = transport.channel("lane", (0, 1)), even_spans(5, 2)
    numbers = torch.full((5,), rank + 1, dtype=torch.int16)
    drive(channel.gather([Spread(numbers, spans)], rows=rows))
    assert numbers.tolist() == [1, 1, 1, 2, 2]
    terms = torch.full((5,), complex(rank, 2 * rank))
    mean = torch.empty_like(terms[spans[rank]])
    drive(channel.reduce([Spread(terms, spans)], [mean], 2, rows=rows))
    assert mean.tolist() == [0.5 + 1j] * (3 - rank)
