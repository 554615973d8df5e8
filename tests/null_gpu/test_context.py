"""A context group on torch's CUDA build, and the GPU's kernels for each kind of tile."""

import functools
import itertools

import pytest
import torch

from autopar.kernels.fused import Attention, as_bias, with_equal_heads
from tests import models
from tests.context.sequences import fed
from tests.null_gpu.training import SMALL, compiled, nccl_calls, on_device, train
from tests.tensor.layers import decoder

pytestmark = pytest.mark.null_gpu

CALLS = {"keys": {"all_gather", "reduce_scatter"}, "heads": {"send", "receive"}}


def train_dealt(rank, strategies, dropout):
    make = functools.partial(decoder, "llama", num_hidden_layers=2, attention_dropout=dropout, head_dim=16)
    for strategy in strategies:
        model = compiled(strategy, make)
        events = train(model, rank, fed(functools.partial(models.tokens, length=11), strategy))
        assert nccl_calls(events) >= CALLS[strategy["context_exchange"]], strategy
        model(**on_device(models.padded_tokens(0, 0, length=11))).loss.backward()


KEYS, HEADS = (dict(context=2, context_exchange=exchange, outputs=["loss"]) for exchange in CALLS)
HALF = dict(compute_dtype="bfloat16")


@pytest.mark.parametrize(
    ("world_size", "strategies", "dropout"),
    [
        (2, [KEYS | dict(zero=3, recompute="full", **SMALL), HEADS | HALF | dict(offload=["activations"])], 0.1),
        (4, [HEADS | dict(tensor=2), KEYS | HALF | dict(pipeline=2)], 0.0),
    ],
    ids=["alone", "with-other-axes"],
)
def test_a_context_group_trains(gpus, world_size, strategies, dropout):
    gpus.run(world_size, train_dealt, strategies, dropout)


def call_kernels(rank):
    """The null GPU's masks read as zeros, so training reaches no tile that has one."""
    for dtype, masked, dropout in itertools.product((torch.bfloat16, torch.float32), (False, True), (0.0, 0.1)):
        shapes = (2, 4, 37, 12), (2, 2, 51, 12), (2, 2, 51, 20)
        query, key, value = with_equal_heads(*(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes))
        bias = as_bias(torch.ones(2, 1, 34, 51, dtype=torch.bool, device="cuda"), query) if masked else None
        attention = Attention(query[:, :, 3:], key, value, bias, dropout, False, 0.3)
        result, logsumexp, _ = attention.forward()
        assert (result.shape, logsumexp.shape) == ((2, 4, 34, 24), (2, 4, 34))
        assert [each.shape for each in attention.backward(result, result, logsumexp)] == [
            each.shape for each in attention[:3]
        ]


def test_torch_accepts_each_kind_of_tile(gpus):
    gpus.run(1, call_kernels)
