"""Properties of the passes after `form_regions`, on made-up graphs of regions."""

import functools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

import autopar
from autopar import ir
from autopar.driver.settings import mesh_for
from autopar.ir import Role, Value, ops
from autopar.ir.aten import Trace
from autopar.ir.order import Order
from autopar.ir.plan import Progress
from autopar.ir.rewrite import new_graph
from autopar.passes import pass_order, run_passes
from autopar.passes.registry import LOWERING
from autopar.passes.sharding.zero import greedy_even, use_order
from autopar.passes.stages.regions import chain

NAMES = list("abcdefg")
PASSES = pass_order([])
PASSES = PASSES[[step.name for step in PASSES].index("shard_optimizer_states") : -len(LOWERING)]


def parameter(name, size, dtype=torch.float32, trainable=True):
    return ir.Parameter(name, (size,), dtype, trainable, dtype, dtype)


dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16])
models = st.tuples(
    *(st.builds(parameter, st.just(n), st.integers(1, 64), dtypes, st.integers(0, 4).map(bool)) for n in NAMES)
).map(lambda parameters: {p.name: p for p in parameters})
#: A graph: for each layer, the weights that it reads, and whether its backward reads them again.
layers = st.lists(
    st.tuples(st.lists(st.sampled_from(NAMES), min_size=1, max_size=3, unique=True), st.booleans()),
    min_size=1,
    max_size=5,
)


@st.composite
def strategies(draw, stages=(3, 3, 3, 2, 1, 0)):
    caps = st.sampled_from([0, 100, 300, 10**6]).map(lambda nbytes: nbytes / 2**20)
    fields = dict(zero=draw(st.sampled_from(stages)), overlap=draw(st.integers(0, 2).map(bool)))
    fields |= dict(grad_bucket_mb=draw(caps))
    if fields["zero"]:
        fields |= dict(param_bucket_mb=draw(caps), shard_degree=draw(st.sampled_from([2, 4])))
        fields |= dict(partition=draw(st.sampled_from(["rows", "greedy_even", "use_order"])))
    if fields["overlap"] and fields["zero"] == 3:
        fields |= dict(prefetch=draw(st.integers(0, 3)), param_streams=draw(st.integers(1, 2)))
    return autopar.Strategy(**fields)


def plan_of(strategy, parameters, layers):
    plan = ir.Plan(strategy, mesh_for(strategy, 4), dict(parameters), trace=Trace(new_graph()))
    forward, backward = [], []
    for index, (names, rereads) in enumerate(layers):
        used = [parameters[name] for name in names]
        weights = tuple(p.value(Role.WEIGHT, p.dtype, ir.Placements()) for p in used)
        earlier = {name for names, _ in layers[:index] for name in names}
        done = [p for p in used if p.trainable and p.name not in earlier]
        gradients = tuple(p.value(Role.GRADIENT, p.dtype, plan.unreduced) for p in done)
        forward.append(ir.Region(f"{index}_forward", weights, (Value(Role.OUTPUT, str(index)),), fx.Graph()))
        backward.insert(0, ir.Region(f"{index}_backward", weights * rereads, gradients, fx.Graph()))
    program = ir.Program(forward=chain(forward)[0], backward=chain(backward)[0], regions=forward + backward)
    plan.programs, plan.order, plan.progress = [program], Order.of(program.forward, program.backward), Progress.REGIONS
    return plan


def sequence(plan):
    return [[ir.collective_of(node) for node in ir.calls(graph, ops.start)] for graph in plan.graphs()]


@settings(max_examples=120)
@given(strategies(), models, st.lists(layers, min_size=2, max_size=3))
def test_ranks_with_different_graphs_issue_the_same_collectives(strategy, parameters, graphs):
    plans = [plan_of(strategy, parameters, graph) for graph in graphs]
    order = functools.reduce(Order.merged, (plan.order for plan in plans), Order())
    for plan in plans:
        assert order.merged(plan.order) == order  # or ranks would negotiate at every step
        plan.order = Order.from_json(order.to_json())
        run_passes(plan, PASSES)
    assert all(sequence(plan) == sequence(plans[0]) for plan in plans)


@given(strategies(), models, layers)
def test_buckets_keep_to_their_caps_and_hold_each_tensor_once(strategy, parameters, graph):
    plan = plan_of(strategy, parameters, graph)
    run_passes(plan, PASSES)
    for collectives in sequence(plan):
        keys = [value.key for collective in collectives for value in collective.operands]
        assert len(keys) == len(set(keys))
        for collective in collectives:
            cap = strategy.grad_bucket_mb if collective.reduces else strategy.param_bucket_mb
            assert len(collective.names) == 1 or collective.nbytes <= cap * 2**20
            assert {value.dtype for value in collective.operands} == {collective.dtype}
    reduced = [name for found in sequence(plan) for c in found if c.reduces for name in c.names]
    assert sorted(reduced) == [name for name in NAMES if parameters[name].trainable]


@given(strategies([3]), models, layers, st.integers(0, 600), st.sampled_from([0, 100, math.inf]))
def test_arrange_keeps_the_order_of_regions_and_of_collectives(strategy, parameters, graph, ahead, behind):
    plan = plan_of(strategy, parameters, graph)
    run_passes(plan, PASSES[:-1])
    before = sequence(plan)
    for computing in (plan.programs[0].forward, plan.programs[0].backward):
        ir.arrange(computing, ahead=ahead, behind=behind)
    ir.verify(plan)
    assert sequence(plan) == before


def owners(sizes, partition, ranks):
    """For each parameter its owner, or None if it is cut into rows."""
    parameters = {str(index): parameter(str(index), size) for index, size in enumerate(sizes)}
    plan = ir.Plan(autopar.Strategy(partition=partition), ir.Mesh(shard=ranks), parameters)
    run_passes(plan, PASSES[:1])
    return [getattr(p.state.shard, "indices", [None])[0] for p in plan.parameters.values()]


@settings(max_examples=200)
@given(
    st.lists(st.integers(0, 20) | st.integers(0, 1000), min_size=1, max_size=24),
    st.sampled_from(["greedy_even", "use_order"]),
    st.integers(2, 6),
)
def test_no_rank_is_left_empty_or_overloaded(sizes, partition, ranks):
    found = owners(sizes, partition, ranks)
    cut = sum(size for size, owner in zip(sizes, found) if owner is None)
    loads = [cut / ranks + sum(s for s, owner in zip(sizes, found) if owner == rank) for rank in range(ranks)]
    largest = max((size for size, owner in zip(sizes, found) if owner is not None), default=0)
    assert min(loads) > 0 or not sum(sizes)
    assert max(loads) <= sum(sizes) / ranks + largest + 1e-9 and largest <= sum(sizes) / ranks
    runs = [owner for owner in found if owner is not None]
    assert partition != "use_order" or runs == sorted(runs)


def test_owners_of_known_cases():
    assert list(greedy_even([40, 10, 30, 20, 10, 10], 2)) == [0, 1, 1, 0, 1, 1]
    assert list(use_order([5, 5, 5, 5], 4)) == [0, 1, 2, 3]
    assert owners([1000, 5, 5], "greedy_even", 2) == [None, 0, 1]
