"""A pipeline's gathers and reductions: once for each stay of a stage's weights, and once a step for each gradient."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from ...ir import Axis, Collective, Kind, Owned, Parameter, Placements, Plan, Program, Role, Step, ops, value_of
from ...ir.aten import results_of, set_results
from ...ir.ops import collective_of
from ...ir.pipeline import Directive, Verb
from ...ir.rewrite import (
    add_handle,
    add_placeholder,
    add_start,
    add_wait,
    change_collective,
    new_graph,
    placeholders,
    reorder,
)
from ...ir.values import Key
from ..stages.bodies import list_regions

TIED = "tied"


def _verb(node: fx.Node) -> Verb | None:
    region = node.args[0] if node.target is ops.run else None
    return region.body.verb if isinstance(region, Directive) else None


def gather_weights(plan: Plan, graph: fx.Graph, gather_of: Callable[[Parameter], Collective]) -> None:
    """Give each `PACK` task its whole weights, gathered or cast as needed. `plan` is one pipeline rank's view."""
    old, lasting, parts = placeholders(graph, Role.WEIGHT), dict[str, fx.Node](), dict[str, fx.Node]()

    def provide(parameter: Parameter) -> fx.Node:
        name, collective = parameter.name, gather_of(parameter)
        if parameter.mirrored:
            (lasting[name],) = add_wait(graph, add_handle(graph, collective))
            return lasting[name]
        parts[name] = parts.get(name) or add_placeholder(graph, collective.operands[0])
        if parameter.weight.shard != Placements().shard:
            return add_wait(graph, add_start(graph, collective, [parts[name]]))[0]
        cast: Any = ops.Cast(parameter.compute_dtype)
        exact = parameter.dtype == parameter.compute_dtype
        lasting[name] = parts[name] if exact else graph.call_function(ops.apply, (cast, parts[name]))
        return lasting[name]

    for pack in [node for node in graph.nodes if _verb(node) is Verb.PACK]:
        with graph.inserting_before(pack):
            names = [value_of(node).name for node in ops.operands_of(pack)]
            pack.args = (pack.args[0], *(lasting.get(name) or provide(plan.parameters[name]) for name in names))
    for node in old.values():
        graph.erase_node(node)


def reduce_gradients(
    plan: Plan, program: Program, reduction_of: Callable[[Plan, Parameter, fx.Node], Collective]
) -> None:
    """Insert the reductions of one pipeline rank's gradients.

    They run within the schedule; but in backward if the gradients join pending ones, as only backward knows the loss's
    scale.
    """
    assert program.forward
    graph, results = program.forward, results_of(program.forward)
    if plan.accumulates or not plan.reduces:
        graph = program.backward = new_graph()
        # The weights that pipeline ranks share keep their place at the end.
        results = {key: add_placeholder(graph, value_of(node)) for key, node in results.items()}
    for key, node in list(results.items()):
        after = node if graph is program.forward else graph.output_node()
        while after.op != "output" and _verb(after) is None:
            after = after.next
        with graph.inserting_before(after):
            if graph is program.backward:
                pending = add_placeholder(graph, replace(value_of(node), role=Role.PENDING))
                node = results[key] = graph.call_function(ops.accumulate, (pending, node))
            if not plan.reduces:
                results[Key(Role.PENDING, key.name)] = results.pop(key)
                continue
            parameter = plan.parameters[key.name]
            collective, holders = reduction_of(plan, parameter, node), parameter.state.pipeline
            if isinstance(holders, Owned) and len(holders.indices) > 1:
                shared = Step(Kind.ALL_REDUCE, Axis.PIPELINE, members=holders.indices)
                collective = replace(collective, steps=(*collective.steps, shared))
            if collective.steps:
                (results[key],) = add_wait(graph, add_start(graph, collective, [node]))
    set_results(graph, results)


def neighbouring(graph: fx.Graph | None, reduces: bool) -> Iterator[list[fx.Node]]:
    """The runs of gathers, or of reductions, between which no task stands."""
    run: list[fx.Node] = []
    for node in list(graph.nodes) if graph else ():
        if node.target is ops.start and collective_of(node).reduces == reduces:
            run.append(node)
        elif run and (node.target is ops.run or node.op == "output"):
            yield run
            run = []


def overlap_schedule(plan: Plan) -> None:
    """Give collectives their streams, and wait for each where its result is first read."""
    strategy = plan.strategy
    for program in plan.programs:
        for graph in filter(None, (program.forward, program.backward, program.refresh)):
            for index, node in enumerate(graph.find_nodes(op="call_function", target=ops.start)):
                collective = collective_of(node)
                if collective.steps[-1].axis is Axis.PIPELINE:  # its members run different programs
                    stream = TIED
                elif collective.reduces:
                    stream = f"grad{index % strategy.grad_streams}"
                else:
                    stream = f"param{index % strategy.param_streams}"
                change_collective(plan, node, stream=stream)
            _wait_late(graph, frees_gradients=strategy.zero >= 2)
        list_regions(program)


def _wait_late(graph: fx.Graph, frees_gradients: bool) -> None:
    """Move each wait to just before its result is first read.

    If a reduction lets go of whole gradients, it is waited for before the next stage's begins.
    """
    placed: dict[fx.Node, None] = dict.fromkeys(graph.find_nodes(op="placeholder"))

    def place(node: fx.Node) -> None:
        for source in node.all_input_nodes:
            if source not in placed:
                place(source)
        placed.setdefault(node)
        placed.update(dict.fromkeys(user for user in node.users if user.target is operator.getitem))

    nodes = [node for node in graph.nodes if node.op == "call_function"]
    reducing: list[fx.Node] = []
    for node in nodes:
        if node.target is ops.wait and frees_gradients and collective_of(node.all_input_nodes[0]).reduces:
            reducing.append(node)
        while reducing and _verb(node) is Verb.TAKE:
            place(reducing.pop(0))
        if node.target not in (ops.wait, operator.getitem) and _verb(node) is not Verb.PACK:
            place(node)
    for node in nodes:
        place(node)
    if list(placed) != list(graph.nodes)[:-1]:
        reorder(graph, placed)
