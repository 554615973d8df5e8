"""Under ZeRO-3 a pipeline gathers whole stages if they fit, and else layer by layer."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar import ir
from autopar.capture import Call, Captures
from autopar.cost.step import predict
from autopar.driver.compiler import Compiler
from autopar.driver.settings import mesh_for, settings_for
from tests import oracle, ranks
from tests.cost.stack import Stack, meta_stack, rows
from tests.models import seeded
from tests.passes.support import keeping

BY_LAYER = dict(pipeline=2, zero=3, schedule="1F1B", microbatches=4, grad_bucket_mb=0, param_bucket_mb=0)
LAYER = 2 * 64 * 256 * 4  # the bytes of a block's weights


def _gathers_in_bodies(plan):
    bodies = (body for program in plan.programs for body in program.bodies.values())
    return sum(ir.collective_of(node).nbytes for body in bodies for node in ir.gathers(body))


def _most_gathered(graph):
    """The most bytes of weights that a graph has started to gather and not yet freed."""
    held = most = 0
    for node in graph.nodes:
        if node in ir.gathers(graph):
            held += ir.collective_of(node).nbytes
        elif node.target is ir.ops.free:
            held -= sum(ir.value_of(n).nbytes for n in node.args if ir.value_of(n).role is ir.Role.WEIGHT)
        most = max(most, held)
    return most


class _Frozen(Stack):
    """Only the ends are trained, so that gathered weights and not gradients make the peak."""

    def __init__(self, layers=12):
        super().__init__(layers)
        self.layers[1:-1].requires_grad_(False)


def _plan(**fields):
    with torch.device("meta"):
        model = _Frozen()
    return autopar.plan(model, BY_LAYER | fields, rows(4), 16)


def test_less_memory_means_more_gathers_by_layer_and_too_little_is_refused():
    whole = predict(roomy := _plan()).peak_bound
    plans = [_plan(memory_limit=whole - saved * LAYER) for saved in (0, 1, 3)]
    gathered = list(map(_gathers_in_bodies, plans))
    assert _gathers_in_bodies(roomy) == gathered[0] == 0 < gathered[1] < gathered[2]
    assert all(predict(plan).peak_bound <= plan.strategy.memory_limit for plan in plans)
    with pytest.raises(autopar.StrategyError, match="over memory_limit"):
        _plan(memory_limit=whole - 6 * LAYER)


@functools.cache
def _captures():
    return Captures(settings_for(meta_stack(8), autopar.Strategy(), None))


def _with_spare(spare, reduces=True, accumulates=False, **fields):
    strategy, captures = autopar.Strategy(**BY_LAYER | fields), _captures()
    compiler = Compiler(captures, strategy, mesh_for(strategy, 4))
    capture, _ = compiler.capture(Call.of_example(rows(4), captures.settings.parameters, "cpu"))
    return compiler.plan(capture, replace(compiler.own_order(capture), spare=spare), reduces, accumulates)


@pytest.mark.parametrize("prefetch", [0, 1, 2])
def test_a_body_holds_one_layer_and_those_that_it_prefetches(prefetch):
    body = _with_spare(0, prefetch=prefetch).programs[0].bodies["stage0.forward"]
    assert _most_gathered(body) == (1 + prefetch) * LAYER


def test_a_whole_stage_is_gathered_as_many_calls_ahead_as_prefetch_says():
    def calls_before_last_gather(prefetch):
        graph = _with_spare(None, schedule="LoopedBFS", prefetch=prefetch).programs[0].forward
        return sum(call < ir.gathers(graph)[-1] for call in ir.calls(graph, ir.ops.call))

    assert [calls_before_last_gather(prefetch) for prefetch in (0, 1, 3)] == [4, 3, 1]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.sampled_from(["GPipe", "Interleaved1F1B", "ZBVZeroBubble", "DualPipeV"]),
    st.integers(0, 5 * LAYER),
    st.sampled_from(
        [dict(overlap=False), dict(prefetch=0), dict(prefetch=3, param_streams=2), dict(param_bucket_mb=1)]
    ),
    st.booleans(),
)
def test_any_spare_memory_gives_a_sound_plan_that_keeps_no_more(schedule, spare, fields, accumulates):
    plan = _with_spare(spare, accumulates=accumulates, schedule=schedule, **fields)  # each pass was verified
    for program in plan.programs:
        kept = sum(ir.collective_of(node).nbytes for node in ir.gathers(program.forward))
        assert min(spare, 4 * LAYER) - LAYER // 2 < kept <= spare


class _Forking(nn.Module):
    """Runs its layers in an order that depends on an argument, and may leave one out."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(_Fork() for _ in range(4))

    def forward(self, x, way):
        for layer in self.layers:
            x = layer(x, way)
        return x.square().mean()


class _Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, way):
        for linear in {"on": (self.first, self.second), "back": (self.second, self.first), "short": (self.second,)}[
            way
        ]:
            x = x + linear(x).tanh()
        return x


def _uneven_script(model, module, rank):
    """Pipelines run different graphs, and a batch of one row leaves a microbatch empty in one of them only."""
    optimizer, seen = oracle.sgd(module.parameters()), []

    def loss(step, count, way):
        return model(x=torch.randn(count, 8, generator=seeded(step, rank)), way=way)

    for step, (count, way) in enumerate([(4, "on"), (1 if rank == 1 else 4, "on"), (4, ["back", "short"][rank % 2])]):
        with model.no_sync():
            loss(step + 10, 4, "on").backward()
        seen.append(loss(step, count, way))
        seen[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return [*seen, loss(9, 4, "on")]


def _trains_by_layer(rank, world_size, fields, spare):
    with keeping(spare):
        model = oracle.assert_equals_ddp(rank, _Forking, _uneven_script, [BY_LAYER | fields])
    assert _gathers_in_bodies(oracle.engine_of(model).latest)


@pytest.mark.slow
def test_pipelines_with_different_graphs_and_empty_microbatches_gather_alike():
    ranks.run(4, _trains_by_layer, dict(schedule="ZBVZeroBubble", recompute="full", partition="greedy_even"), 300)


def _within_a_limit(rank, world_size):
    """The limit leaves room for whole stages until one rank's batch grows."""
    fields, counts = BY_LAYER | dict(microbatches=2), [(4, 4, 4, 4), (4, 4, 4, 4), (4, 4, 24, 4), (6, 6, 6, 6)]
    make = functools.partial(_Frozen, 8)
    limit = predict(autopar.plan(make(), fields, torch.zeros(4, 64), world_size)).peak_bound

    def batches(step, rank):
        return dict(x=torch.randn(counts[step][rank], 64, generator=seeded(step, rank)))

    losses, state = oracle.train_plain(make, batches, world_size, steps=len(counts))
    torch.manual_seed(0)
    model = autopar.compile(make(), fields | dict(memory_limit=limit))
    engine, optimizer, by_layer = oracle.engine_of(model), oracle.sgd(model.parameters()), []
    for step in range(len(counts)):
        if step == 1:
            with torch.no_grad():
                model(x=torch.zeros(176, 64))
            by_layer.append(bool(_gathers_in_bodies(engine.latest)))
        loss = model(**batches(step, rank))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        oracle.assert_close(loss, losses[rank][step])
        by_layer.append(bool(_gathers_in_bodies(engine.latest)))
    oracle.assert_close(oracle.whole_state(model), state)
    assert by_layer == [False, True, False, True, True]  # an evaluation's needs do not bind training


@pytest.mark.slow
def test_a_larger_batch_in_one_pipeline_makes_all_gather_by_layer():
    ranks.run(4, _within_a_limit)
