"""The verifier, proved by mutation."""

import operator
import random
from dataclasses import replace

import pytest
import torch
from torch import fx

import autopar
from autopar import ir
from autopar.ir import ops
from autopar.ir.aten import results_of
from autopar.ir.order import Order, RegionAccess
from autopar.passes import Pass, run_passes
from tests.passes.support import captured, compiler_for, plugin, tiny_plan

SINGLE = dict(grad_bucket_mb=0, param_bucket_mb=0)
VARIANTS = [
    dict(zero=0),
    dict(zero=0, world_size=1, compute_dtype="bf16"),
    dict(zero=0, reduces=False, accumulates=True),
    dict(zero=1, **SINGLE),
    dict(zero=1, partition="use_order", compute_dtype="bf16", accumulates=True),
    dict(zero=1, compute_dtype="bf16", reduces=False, accumulates=True),
    dict(zero=2, partition="greedy_even", shard_degree=2, overlap=False),
    dict(zero=3, **SINGLE),
    dict(zero=3, partition="greedy_even", compute_dtype="bf16", reduce_dtype="bf16"),
    dict(zero=3, partition="use_order", hierarchical=2, recompute="full"),
]


def redirect(node, replacement):
    for user in list(node.users):
        user.args = fx.map_arg(user.args, lambda source: replacement if source is node else source)
    node.graph.erase_node(node)


def with_dependants(node):
    """Erase all that reads the node. Frees and the output just lose that operand."""
    for user in list(node.users):
        if user.op == "output":
            user.args = ({key: result for key, result in results_of(node.graph).items() if result is not node},)
        elif user.target is ops.free:
            user.args = tuple(source for source in user.args if source is not node)
        elif user in node.users:
            with_dependants(user)
    node.graph.erase_node(node)


def with_all_dependants(node):
    for user in list(node.users):
        if user in node.users:
            with_all_dependants(user)
    node.graph.erase_node(node)


DELETIONS = {
    "users read None": lambda node: redirect(node, None),
    "users read its first input": lambda node: redirect(node, next(iter(node.all_input_nodes), None)),
    "users read its last input": lambda node: redirect(node, next(reversed(node.all_input_nodes), None)),
    "dependants go": with_dependants,
    "dependants go, the output too": with_all_dependants,
}


def call_nodes(plan):
    return [node for graph in plan.graphs() for node in graph.nodes if node.op == "call_function"]


def verdict(plan, mutate):
    with pytest.raises(autopar.VerificationError) as caught:
        run_passes(plan.copy(), [Pass("mutant", mutate)])
    error = caught.value
    assert error.pass_name == "mutant" and "malformed" not in error.detail
    assert all(word and word in str(error) for word in ("mutant", error.node, error.rule))
    return error


def snapshots(variant):
    """The plan as a plugin meets it: with fresh collectives, in the default place, and last of all."""
    found = []
    with (
        plugin(lambda plan: found.append(plan.copy()), "early", after="insert_collectives"),
        plugin(lambda plan: found.append(plan.copy()), "late"),
    ):
        final = tiny_plan(**variant, passes=["early", "late"])
    return [*(plan for plan in found if plan.trace), final]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_deleting_any_call_node_is_caught(variant):
    early, late, final = snapshots(variant)
    for plan, stride in ((early, 5), (late, 2), (final, 1)):
        for position in range(len(call_nodes(plan))):
            for delete in list(DELETIONS.values())[position % stride :: stride]:
                verdict(plan, lambda plan: delete(call_nodes(plan)[position]))  # noqa: B023


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_swaps_that_break_a_dependency_are_caught(variant):
    plan = tiny_plan(**variant)
    nodes = call_nodes(plan)
    pairs = [(source, node) for node in nodes for source in node.all_input_nodes if source.op == "call_function"]
    # These two have no edge between them: a free follows its value's readers, and a start reads until its wait.
    for node in nodes:
        for reader in {user for source in node.args for user in source.users} if node.target is ops.free else ():
            followers = [user for user in reader.users if user.target is ops.wait]
            pairs += [(earlier, node) for earlier in (reader, *followers) if earlier is not node]
    runs = [node for node in nodes if node.target is ops.run]
    pairs += [(first, second) for first, second in zip(runs, runs[1:]) if first.graph is second.graph]  # noqa: RUF007
    positions = sorted({(nodes.index(first), nodes.index(second)) for first, second in pairs})

    def swap(plan, pair):
        first, second = (call_nodes(plan)[position] for position in pair)
        follower = second.next
        first.prepend(second)
        follower.prepend(first)

    for pair in random.Random(0).sample(positions, min(len(positions), 30)):
        verdict(plan, lambda plan: swap(plan, pair))  # noqa: B023


def backward(plan):
    return plan.programs[0].backward


def wait_twice(plan):
    wait = ir.calls(backward(plan), ops.wait)[0]
    with wait.graph.inserting_after(wait):
        wait.graph.call_function(ops.wait, wait.args)


def reduce_twice(plan):
    start = ir.reductions(backward(plan))[0]
    with start.graph.inserting_after(start):
        start.graph.call_function(ops.start, start.args)


def free_early(plan):
    run = ir.calls(backward(plan), ops.run)[0]
    with run.graph.inserting_before(run):
        run.graph.call_function(ops.free, (run.args[1],))


def free_in_flight(plan):
    start = ir.reductions(backward(plan))[0]
    with start.graph.inserting_after(start):
        start.graph.call_function(ops.free, (start.args[1],))


def change_steps(plan):
    start = ir.reductions(backward(plan))[0]
    ir.change_collective(plan, start, steps=(ir.Step(ir.Kind.ALL_REDUCE, ir.Axis.SHARD),))


def change_shape(plan):
    node = next(n for n in backward(plan).find_nodes(op="placeholder") if ir.value_of(n).role is ir.Role.ACTIVATION)
    node.meta["value"] = replace(ir.value_of(node), shape=(1, 2, 3))


def applying(function):
    return lambda plan: ir.apply_to(ir.gradients(backward(plan))["spare"], function) and None


def add_foreign_op(plan):
    node = ir.gradients(backward(plan))["spare"]
    with node.graph.inserting_after(node):
        node.graph.call_function(operator.mul, (node, 2))


@pytest.mark.parametrize(
    ("mutate", "rule"),
    [
        (wait_twice, "each start is waited for once"),
        (reduce_twice, "each gradient is reduced once"),
        (free_early, "no use after free"),
        (free_in_flight, "no use before wait"),
        (change_steps, "placements agree"),
        (change_shape, "shapes agree"),
        (applying(torch.Tensor.double), "dtypes agree"),
        (applying(lambda gradient: gradient.sum().item()), "dtypes agree"),
        (add_foreign_op, "only known ops"),
        (lambda plan: backward(plan).erase_node(ir.calls(backward(plan), ops.free)[0]), "no buffer leaks"),
        (lambda plan: with_dependants(ir.reductions(backward(plan))[0]), "each gradient is delivered"),
    ],
)
def test_each_fault_is_charged_to_its_rule(mutate, rule):
    assert verdict(tiny_plan(zero=3), mutate).rule == rule


def test_a_gather_that_only_other_ranks_need_cannot_be_dropped():
    settings, trace = captured()
    compiler = compiler_for(settings, zero=3, param_bucket_mb=0)
    order = compiler.own_order(trace).merged(Order((("spare",),), (RegionAccess(("spare",), ("spare",)),)))
    plan = compiler.plan(trace, order)
    for index in (0, 1):

        def drop(plan, index=index):
            starts = ir.gathers(list(plan.graphs())[index])
            with_dependants(next(node for node in starts if ir.collective_of(node).names == ("spare",)))

        error = verdict(plan, drop)
        assert (error.node, error.rule) == ("spare", "ranks issue the same sequence")


def test_nonsense_in_a_graph_is_a_verification_error_too():
    with (
        plugin(lambda plan: setattr(backward(plan).output_node(), "args", (3,))),
        pytest.raises(autopar.VerificationError, match="after pass 'plugin', node 'backward'"),
    ):
        tiny_plan(passes=["plugin"])


def test_an_aten_op_without_an_origin_is_charged_to_the_pass_that_added_it():
    def add(plan):
        with plan.trace.graph.inserting_before(plan.trace.graph.output_node()):
            plan.trace.graph.call_function(torch.ops.aten.ones.default, ([1],))

    with plugin(add, before="form_regions"), pytest.raises(autopar.VerificationError, match=r"'plugin'.*add_node"):
        tiny_plan(passes=["plugin"])
