"""`backend="inductor"` trains as eager does, and compiles each distinct region once."""

import functools

import pytest
import torch
from torch import fx, nn
from torch._dynamo.utils import counters

import autopar
from autopar.passes.lowering.fuse import fuse
from autopar.runtime.inductor import Fuser
from tests.oracle import assert_close, assert_equals_plain, engine_of, train, whole_state
from tests.ranks import on_ranks, run
from tests.runtime.stack import WIDTH, Stack, batches

INDUCTOR = dict(backend="inductor")


def compilations(model):
    return engine_of(model).executor.regions.fuser.compilations


def _train_at_depths(rank, world_size, depths):
    counts = []
    for depth in depths:
        model = assert_equals_plain(
            rank, world_size, functools.partial(Stack, depth), batches, [dict(zero=3, **INDUCTOR)]
        )
        counts.append(compilations(model))
    return counts, counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.slow
def test_compilation_grows_neither_with_depth_nor_with_processes():
    [((shallow,), _, _)] = run(1, _train_at_depths, [3])
    assert shallow > 0
    for (deep,), found_on_disk, compiled in run(2, _train_at_depths, [7]):
        assert (deep, found_on_disk, compiled) == (shallow, shallow, 0)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.norm = nn.Parameter(torch.randn(WIDTH, 4).t()), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return (self.norm(x * self.scale) * x).mean()


@pytest.mark.slow
@on_ranks(1)
def test_buffers_are_written_and_a_transposed_parameter_is_read(rank):
    model = assert_equals_plain(rank, 1, Normed, batches, [dict(zero=0, **INDUCTOR)])
    assert compilations(model) and not model.scale.is_contiguous() and model.norm.num_batches_tracked == 3


@pytest.mark.slow
@on_ranks(1)
def test_recomputation_replays_dropout(rank):
    def trained(**strategy):
        torch.manual_seed(0)
        model = autopar.compile(Stack(2, dropout=0.5), strategy)
        return train(model, batches, rank), whole_state(model)

    assert_close(trained(recompute="full", **INDUCTOR), trained())


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 3, bias=False))

    def forward(self, x):
        return self.layers(x)[1:].sin().sum() / x.shape[0]


@pytest.mark.slow
@on_ranks(1)
def test_changing_shapes_share_their_kernels(rank):
    def ragged(step, rank):
        return batches(step, rank, rows=(5, 9, 6, 21, 13, 4)[step])

    early, late = (assert_equals_plain(rank, 1, Wave, ragged, [INDUCTOR], steps=steps) for steps in (2, 6))
    assert 0 < compilations(early) == compilations(late)
    assert counters["aot_autograd"]["autograd_cache_hit"] >= compilations(late)


@pytest.mark.slow
@on_ranks(2)
def test_a_pipeline_splits_its_backward(rank):
    strategy = dict(pipeline=2, schedule="ZBVZeroBubble", microbatches=4, **INDUCTOR)
    assert compilations(assert_equals_plain(rank, 2, functools.partial(Stack, 4), batches, [strategy], steps=2))


@pytest.mark.slow
@on_ranks(1)
def test_results_that_simplify_to_one_tensor_keep_their_own_memory(rank):
    def function(x, y):
        product = x @ y.as_strided((3, 3), (3, 1), 1)  # counted from the storage's start, which is x
        return product.clone(), product.clone(), x * 1, product.t()

    x, y = torch.randn(2, 3, 3)
    graph = fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(x, y).graph
    fuse(graph)
    (fuser := Fuser()).bind(graph, "function")
    results = fx.GraphModule({}, graph)(x, y)
    assert_close(results, function(x, y))
    assert fuser.compilations == 1 and len({t.untyped_storage().data_ptr() for t in (x, y, *results)}) == 5


@on_ranks(2)
def test_a_missing_compiler_on_one_rank_stops_all_at_once(rank):
    from torch._inductor import config

    if rank == 1:
        config.cpp.cxx = ("no-such-compiler",)
    with pytest.raises(autopar.Error, match=r"needs a C\+\+ compiler"):
        autopar.compile(Stack(), dict(zero=3, **INDUCTOR))
