"""Buckets in which small tensors travel in a table, beside large and uneven ones."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar.ir import packing
from autopar.runtime.packing import Table
from tests.oracle import assert_close, assert_equals_plain, engine_of, train, whole_state
from tests.ranks import on_ranks
from tests.runtime.fake_device import fake_device

SHAPES = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=5)


@given(SHAPES, st.integers(1, 4), st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_each_row_holds_one_members_parts(shapes, members, dtype):
    shapes = [(members * rows, *others) for rows, *others in shapes]
    wholes = [torch.randn(shape).bfloat16().float() for shape in shapes]
    table = Table(range(len(shapes)), shapes, members)
    flat = table.of_wholes(wholes, dtype)
    for member, row in enumerate(flat.chunk(members)):
        parts = [whole.chunk(members)[member] for whole in wholes]
        table.empty_row(row, found := [torch.empty_like(part) for part in parts])
        assert all(map(torch.equal, found, parts))
        table.fill_row(row.zero_(), parts)
    table.to_wholes(flat, found := [torch.empty_like(whole) for whole in wholes])
    assert all(map(torch.equal, found, wholes))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        widths = (8, 4, 12, 7, 4, 16, 16, 4)
        self.layers = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Linear(4, 4)

    def forward(self, x):
        return (self.layers(x) * self.scale).square().mean()


def batches(step, rank):
    return dict(x=torch.randn(3, 8, generator=torch.Generator().manual_seed(10 * step + rank)))


@pytest.mark.parametrize("on_streams", [False, True])
@on_ranks(2)
def test_every_stage_equals_one_process(rank, on_streams):
    packing.SMALL_BYTES = 512  # so that one weight is large
    with fake_device() if on_streams else contextlib.nullcontext():
        strategies = [dict(zero=zero) for zero in range(4)]
        model = assert_equals_plain(rank, 2, Mixed, batches, strategies)
    plan = engine_of(model).latest
    (reduction,) = map(autopar.ir.collective_of, autopar.ir.reductions(plan.programs[0].backward))
    assert len(packing.small_tensors(reduction, plan.mesh)) == len(reduction.operands) - 4


@pytest.mark.slow
@pytest.mark.parametrize("on_streams", [False, True])
@on_ranks(4)
def test_replicas_and_other_dtypes_equal_tensors_that_travel_alone(rank, on_streams):
    def trained(strategy):
        torch.manual_seed(0)
        model = autopar.compile(Mixed(), strategy | dict(shard_degree=2))
        return train(model, batches, rank, steps=2), whole_state(model)

    with fake_device() if on_streams else contextlib.nullcontext():
        for strategy in (dict(zero=1), dict(zero=2, reduce_dtype="bf16"), dict(zero=3, compute_dtype="bf16")):
            assert_close(trained(strategy), trained(strategy | dict(grad_bucket_mb=0, param_bucket_mb=0)), strategy)
