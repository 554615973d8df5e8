"""The operations with which passes, built in or plugged in, rewrite a program's graphs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, fx

from ..torch_compat.graphs import call_node
from . import ops
from .aten import results_of, set_results
from .ops import Collective, Purpose, collective_of, value_of
from .plan import Plan
from .redistribution import Delivery
from .region import Region
from .values import Key, Role, Value


def calls(graph: fx.Graph, target: Callable[..., Any]) -> list[fx.Node]:
    """The graph's nodes with this op, in order."""
    return list(graph.find_nodes(op="call_function", target=target))


def regions_of(graph: fx.Graph | None) -> list[Region]:
    """The regions that a graph runs, in order. A graph that a program lacks runs none."""
    return [cast(Region, node.args[0]) for node in calls(graph, ops.run)] if graph else []


def gathers(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that start a gather or broadcast of weights, in order."""
    return [node for node in calls(graph, ops.start) if collective_of(node).purpose is Purpose.WEIGHT]


def reductions(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that start a reduction of gradients, in order."""
    return [node for node in calls(graph, ops.start) if collective_of(node).purpose is Purpose.GRADIENT]


def redistributions(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that start a transfer of an activation between the ranks that share a layer, in order."""
    return [node for node in calls(graph, ops.start) if collective_of(node).redistribution]


def deliveries(graph: fx.Graph) -> list[Delivery]:
    """The transfers between tokens and experts that a graph starts, in order."""
    moves = (collective_of(node).redistribution for node in calls(graph, ops.start))
    return [moved for moved in moves if isinstance(moved, Delivery)]


def gradients(graph: fx.Graph) -> dict[str, fx.Node]:
    """The gradients that the graph delivers, by parameter name."""
    if graph.output_node().meta.get("interim"):
        return {}
    return {key.name: node for key, node in results_of(graph).items() if key.role is Role.GRADIENT}


def mark_interim(graph: fx.Graph) -> None:
    """Say that a pipeline's graph does not deliver the gradients that it returns: another graph adds to them."""
    graph.output_node().meta["interim"] = True


def placeholders(graph: fx.Graph, role: Role | None = None) -> dict[Key, fx.Node]:
    nodes = {value_of(node).key: node for node in graph.find_nodes(op="placeholder")}
    return {key: node for key, node in nodes.items() if role in (None, key.role)}


def new_graph() -> fx.Graph:
    """An empty graph, in which new nodes go before the output."""
    graph = fx.Graph()
    graph.inserting_before(graph.output({}))
    return graph


def add_placeholder(graph: fx.Graph, value: Value) -> fx.Node:
    with graph.inserting_before(None):
        node = graph.placeholder(f"{value.role}_{value.name}")
    node.meta["value"] = value
    return node


def add_results(graph: fx.Graph, results: Mapping[Key, fx.Node]) -> None:
    """Make the graph return these nodes, in place of any that it returned under the same keys."""
    set_results(graph, results_of(graph) | dict(results))


def add_op(graph: fx.Graph, op: Callable[..., Any], subject: Any, operands: Sequence[fx.Node]) -> list[fx.Node]:
    """Add one of the `ORDERED` ops at the graph's insertion point. Returns a node for each result."""
    return _take_apart(call_node(graph, op, (subject, *operands)))


def add_start(graph: fx.Graph, collective: Collective, operands: Sequence[fx.Node]) -> fx.Node:
    """Start a collective at the graph's insertion point."""
    return call_node(graph, ops.start, (collective, *operands))


def add_handle(graph: fx.Graph, collective: Collective) -> fx.Node:
    """Take the handle of a collective that another graph starts."""
    node = add_placeholder(graph, collective.handle)
    node.meta["collective"] = collective
    return node


def add_wait(graph: fx.Graph, handle: fx.Node) -> list[fx.Node]:
    """Wait at the graph's insertion point. Returns a node for each result."""
    return _take_apart(call_node(graph, ops.wait, (handle,)))


def _take_apart(node: fx.Node) -> list[fx.Node]:
    return [call_node(node.graph, operator.getitem, (node, index)) for index in range(len(ops.yielded_by(node)))]


def apply_to(node: fx.Node, function: Callable[[Tensor], Tensor]) -> fx.Node:
    """Make every reader of a value read `function(value)`. The function is elementwise, and returns a new tensor."""
    graph, readers = node.graph, list(node.users)
    with graph.inserting_after(node):
        result = graph.call_function(ops.apply, (function, node))  # type: ignore[arg-type]
    for reader in readers:
        if reader.target is ops.free:
            reader.args = (*reader.args, result)
        else:
            reader.replace_input_with(node, result)
    # After `plan_memory` a value that was returned has no free, and now needs one.
    if calls(graph, ops.free) and len(node.users) == 1 and not ops.is_lasting(node):
        with graph.inserting_after(result):
            graph.call_function(ops.free, (node,))
    return result


def change_collective(plan: Plan, node: fx.Node, **fields: Any) -> None:
    """Change the `dtype`, `stream` or `steps` of the collective that a node starts."""
    old = collective_of(node)
    new = replace(old, **fields)
    node.update_arg(0, new)  # type: ignore[arg-type]
    if old.purpose is Purpose.WEIGHT and old.in_place:
        for graph in plan.graphs():
            for handle in graph.find_nodes(op="placeholder"):
                if handle.meta.get("collective") == old:
                    handle.meta["collective"] = new


def merge(handles: Sequence[fx.Node]) -> fx.Node:
    """Merge collectives with equal steps and dtype into one bucket, and return its handle.

    The bucket stands where the first gather or the last reduction stood. Call `arrange` afterwards.
    """
    if len(handles) == 1:
        return handles[0]
    graph, parts = handles[0].graph, [collective_of(handle) for handle in handles]
    bucket = replace(
        parts[0],
        operands=tuple(value for part in parts for value in part.operands),
        results=tuple(value for part in parts for value in part.results),
        due=parts[-1 if parts[0].reduces else 0].due,
    )
    with graph.inserting_before(handles[-1] if bucket.reduces else handles[0]):
        if handles[0].op == "placeholder":
            merged = add_handle(graph, bucket)
        else:
            merged = add_start(graph, bucket, [node for handle in handles for node in ops.operands_of(handle)])
        waits = [user for handle in handles for user in handle.users if user.target is ops.wait]
        if waits:
            results = {value_of(node).key: node for node in add_wait(graph, merged)}
    replaced = {result: results[value_of(result).key] for wait in waits for result in wait.users}
    for reader in dict.fromkeys(reader for result in replaced for reader in result.users):  # each may read thousands
        reader.args = fx.map_arg(reader.args, lambda source: replaced.get(source, source))
    for node in (*replaced, *waits):
        graph.erase_node(node)
    if not waits:
        gone = {value_of(handle).key for handle in handles}
        kept = {key: node for key, node in results_of(graph).items() if key not in gone}
        set_results(graph, kept | {bucket.handle.key: merged})
    for handle in handles:
        graph.erase_node(handle)
    return merged


def reorder(graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    """Put the graph's nodes, all but its output, in this order."""
    output = graph.output_node()
    for node in nodes:
        output.prepend(node)


def chain(steps: Iterable[Region | Collective]) -> tuple[fx.Graph, dict[Key, fx.Node]]:
    """A graph that runs these regions and transfers and takes what none of them makes, and its nodes by key.

    A transfer is waited for by its first reader.
    """
    graph, nodes, handles = new_graph(), dict[Key, fx.Node](), dict[Key, fx.Node]()
    for step in steps:
        for value in step.operands:
            if value.key in handles:
                (nodes[value.key],) = add_wait(graph, handles.pop(value.key))
            elif value.key not in nodes:
                nodes[value.key] = add_placeholder(graph, value)
        operands = [nodes[value.key] for value in step.operands]
        if isinstance(step, Collective):
            handles[step.results[0].key] = add_start(graph, step, operands)
        else:
            nodes |= {value_of(node).key: node for node in add_op(graph, ops.run, step, operands)}
    nodes |= {key: add_wait(graph, handle)[0] for key, handle in handles.items()}
    returned = (Role.OUTPUT, Role.GRADIENT, Role.INPUT_GRADIENT)
    add_results(graph, {key: node for key, node in nodes.items() if key.role in returned})
    return graph, nodes
