"""Every strategy runs through torch's CUDA build. `gpus.run` checks the ranks' logs, and `train` the host's waits."""

import functools

import pytest
import torch
from torch import nn

from autopar import schedules
from tests import models
from tests.null_gpu import log
from tests.null_gpu.training import SMALL, compiled, nccl_calls, train
from tests.passes.support import columns_plugin, keeping
from tests.runtime.stack import WIDTH, Stack
from tests.tensor.layers import both_kinds, decoder, fed

pytestmark = pytest.mark.null_gpu

ROWS, OWNERS, MESSAGES = {"reduce_scatter", "all_gather"}, {"reduce", "broadcast"}, {"send", "receive"}

#: Strategies, each with calls that its steady steps must make.
ZERO = [(dict(zero=0, grad_bucket_mb=0.0005), {"all_reduce"})] + [
    (dict(zero=zero, partition=partition, **SMALL), ROWS if partition == "rows" else OWNERS)
    for zero in (1, 2, 3)
    for partition in ("rows", "greedy_even", "use_order")
]
OPTIONS = [
    (dict(zero=3, grad_streams=2, param_streams=2, prefetch=2, **SMALL), ROWS),
    (dict(zero=3, overlap=False, **SMALL), ROWS),
    (dict(zero=3, compute_dtype="bfloat16", reduce_dtype="float32", recompute="full"), ROWS),
    (dict(zero=2, compute_dtype="float16", recompute="selective"), ROWS),
    (dict(zero=0, reduce_dtype="bfloat16"), {"all_reduce"}),
]
SCHEDULES = [
    (dict(pipeline=2, schedule=name, microbatches=4), MESSAGES) for name in schedules.NAMES if name != "forward-only"
]
DEEP_SCHEDULES = [(strategy | dict(pipeline=4, microbatches=8), calls) for strategy, calls in SCHEDULES]
MESHES = [
    (dict(zero=1, shard_degree=2, **SMALL), ROWS),
    (dict(zero=3, shard_degree=2, **SMALL), ROWS),
    (dict(zero=2, shard_degree=2, partition="greedy_even", **SMALL), OWNERS),
    (dict(zero=0, hierarchical=2), MESSAGES),
    (dict(zero=3, hierarchical=2, **SMALL), MESSAGES),
    (dict(zero=2, hierarchical=2, partition="use_order", **SMALL), MESSAGES),
]
SHARDED_PIPELINES = [
    (dict(pipeline=2, zero=0), MESSAGES),
    (dict(pipeline=2, zero=1, partition="greedy_even"), MESSAGES | OWNERS),
    (dict(pipeline=2, zero=2, schedule="Interleaved1F1B", microbatches=4, **SMALL), MESSAGES | ROWS),
    (dict(pipeline=2, zero=3, schedule="DualPipeV", microbatches=4, compute_dtype="bfloat16"), MESSAGES | ROWS),
]


class Chain(torch.nn.Sequential):
    """The least that can be cut into eight stages. Every rank of a pipeline traces all of it."""

    def __init__(self):
        super().__init__(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))

    def forward(self, x):
        return super().forward(x).mean()


def stack(depth):
    return functools.partial(Stack, depth, dropout=0.1)


def train_each(rank, cases, make):
    for strategy, calls in cases:
        steady = train(compiled(strategy, make), rank)
        assert nccl_calls(steady) >= calls, strategy
        # NVLink SHARP can sum, but not average. A pipeline also compares its loss scales, as a maximum of four numbers.
        reductions = {(call["reduction"], call["count"]) for call in log.of_kind("nccl", steady)} - {("max", 4)}
        assert {reduction for reduction, _ in reductions} <= {"", "sum"}, strategy


@pytest.mark.parametrize(
    ("world_size", "cases", "make"),
    [
        pytest.param(2, ZERO, stack(2), id="zero-2"),
        pytest.param(4, ZERO, stack(2), id="zero-4"),
        pytest.param(2, OPTIONS, stack(2), id="options-2"),
        pytest.param(4, OPTIONS, stack(2), id="options-4"),
        pytest.param(2, SCHEDULES, Chain, id="schedules-2"),
        pytest.param(4, DEEP_SCHEDULES, Chain, id="schedules-4"),
        pytest.param(4, MESHES, stack(2), id="meshes-4"),
        pytest.param(4, SHARDED_PIPELINES, stack(4), id="sharded-pipelines-4"),
    ],
)
def test_a_stack_trains(gpus, world_size, cases, make):
    gpus.run(world_size, train_each, cases, make)


def train_by_layer(rank):
    with keeping(0):
        train_each(rank, [(dict(pipeline=2, zero=3, prefetch=2, param_streams=2, **SMALL), MESSAGES | ROWS)], stack(4))


def test_a_pipeline_gathers_layer_by_layer(gpus):
    gpus.run(4, train_by_layer)


def train_by_columns(rank):
    with columns_plugin():
        train_each(rank, [(dict(zero=zero, passes=["columns"], **SMALL), ROWS) for zero in (1, 3)], stack(2))


def test_weights_that_are_cut_by_columns_train(gpus):
    gpus.run(2, train_by_columns)


def train_llama(rank, strategy, calls):
    model = compiled(
        strategy | dict(compute_dtype="bfloat16"), functools.partial(models.llama, tie_word_embeddings=True)
    )
    assert nccl_calls(train(model, rank, models.tokens)) >= calls


@pytest.mark.parametrize(
    ("world_size", "strategy", "calls"),
    [(2, dict(zero=3), ROWS), (4, dict(pipeline=2, zero=2, microbatches=4), MESSAGES | ROWS)],
    ids=["zero-3", "pipeline"],
)
def test_a_llama_trains(gpus, world_size, strategy, calls):
    gpus.run(world_size, train_llama, strategy, calls)


def train_split(rank, strategies):
    for strategy in both_kinds(strategies):
        make = functools.partial(decoder, "llama", num_hidden_layers=2, attention_dropout=0.1, head_dim=16)
        model = compiled(strategy | dict(compute_dtype="bfloat16"), make)
        calls = nccl_calls(train(model, rank, fed(models.padded_tokens, strategy)))
        assert calls >= (ROWS if strategy["shared_batch"] else OWNERS), strategy


@pytest.mark.parametrize(
    ("world_size", "strategies"),
    [
        (2, [dict(tensor=2, recompute="full"), dict(tensor=2, offload=["activations"])]),
        (4, [dict(tensor=2, zero=3, **SMALL), dict(tensor=2, pipeline=2)]),
    ],
    ids=["alone", "with-other-axes"],
)
def test_a_tensor_group_trains(gpus, world_size, strategies):
    gpus.run(world_size, train_split, strategies)


class Layer(nn.Module):
    """Several weights, each larger than a bucket."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(2048, 2048) for _ in range(3))

    def forward(self, x):
        return self.third(self.second(self.first(x)))


class Wide(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.sum()


def launches_for_one_more_layer(rank, strategy):
    def launches(depth):
        model = compiled(strategy, functools.partial(Wide, depth))
        events = train(model, rank, lambda *_: dict(x=torch.zeros(2, 2048)), steady=1)
        return len({call["launch"] for call in log.of_kind("nccl", events)})

    return launches(5) - launches(4)


def test_a_layers_collectives_are_one_launch(gpus):
    for zero, count in ((0, 1), (1, 2), (3, 3)):
        assert gpus.run(2, launches_for_one_more_layer, dict(zero=zero)) == [count] * 2
