"""An expert group on torch's CUDA build."""

import functools

import pytest
import torch

from autopar.kernels.products import grouped_mm
from autopar.kernels.routing import COUNT_ROUTES, INCOMING, OUTGOING, SPREAD_ROWS, SUM_ROWS
from tests import models
from tests.experts.mixtures import FAMILIES, family, fed
from tests.null_gpu import log
from tests.null_gpu.training import SMALL, compiled, nccl_calls, on_device, step
from tests.oracle import adamw

pytestmark = pytest.mark.null_gpu

LAYERS, HALF = 2, dict(compute_dtype="bfloat16")


def train_routed(rank, cases):
    for name, strategy in cases:
        model = compiled(strategy, functools.partial(family, name, num_hidden_layers=LAYERS))
        optimizer = adamw(model.parameters())
        first, second = (on_device(fed(models.tokens, strategy)(index, rank)) for index in range(2))
        step(model, optimizer, first)
        with log.recording() as events:
            step(model, optimizer, second)
        assert nccl_calls(events) >= {"send", "receive"}, strategy
        syncs = [sync["call"] for sync in log.of_kind("sync", events)]
        if strategy.keys().isdisjoint(("pipeline", "tensor", "context", "offload")):
            assert syncs == ["cudaMemcpyAsync", "cudaStreamSynchronize"] * LAYERS, name  # each pair is one copy


def test_each_family_waits_for_the_device_once_in_a_layer(gpus):
    strategies = [dict(expert=2, **HALF), dict(expert=2, zero=3, recompute="full", **SMALL)] * 2
    gpus.run(2, train_routed, list(zip(FAMILIES, strategies)))


def test_with_other_axes_and_offload(gpus):
    others = [dict(tensor=2), dict(pipeline=2, **HALF), dict(context=2, offload=["activations", "optimizer"])]
    gpus.run(4, train_routed, [("mixtral", dict(expert=2, **more)) for more in others])


def call_kernels(rank):
    """The null GPU's counts read as zeros, so in training no row reaches an expert."""
    picked, counts = torch.zeros(9, 2, dtype=torch.int64, device="cuda"), torch.full((2, 2, 1, 4), 3)
    ends = torch.zeros(2, dtype=torch.int32, device="cuda")
    with log.without_host_syncs():
        assert COUNT_ROUTES(picked, 4, 2, 1).shape == counts.shape[1:]
        _, slots, *_ = OUTGOING(picked, counts, 4, 0)
        places, _, _, _, on_host, order, starts = INCOMING(slots.repeat(2, 1), counts, 2, 0)
        for dtype, offsets, width in (
            (torch.bfloat16, ends, 16),
            (torch.bfloat16, ends, 20),
            (torch.float32, on_host, 5),
        ):
            rows, matrices = (torch.empty(shape, dtype=dtype, device="cuda") for shape in ((12, width), (2, 24, width)))
            if offsets.is_cpu or torch.cuda.get_device_capability() >= (9, 0):
                result = grouped_mm(rows, matrices.mT, offsets)
                assert grouped_mm(rows.mT, result, offsets).shape == (2, width, 24)
            assert SUM_ROWS(rows, order, starts).shape == (12, width)
            assert SPREAD_ROWS(rows, places[:12], starts, 2).shape == (12, 2, width)


def test_torch_accepts_the_kernels_and_none_waits(gpus):
    gpus.run(1, call_kernels)
