"""Lets backward compute from what forward read, although something may write to it in between."""

from __future__ import annotations

from torch import fx

from ...ir import Role
from ...ir.aten import OPAQUE, Trace, aten, origin_of, owner
from ...torch_compat.tracing import faking, mode_of


def exposed_memory(trace: Trace) -> set[fx.Node]:
    """The memory that the script, eager code or the graph may edit before backward: operands, outputs and the like."""
    graph = trace.graph
    shared = [node for key, node in trace.results.items() if key.role is Role.OUTPUT]
    shared += graph.find_nodes(op="placeholder")
    for call in graph.find_nodes(op="call_function", target=OPAQUE):
        shared += *call.all_input_nodes, *call.users
    return set(map(owner, shared))


def snapshot(reader: fx.Node, source: fx.Node) -> fx.Node:
    """Add a copy of an operand, which forward makes just before `reader`."""
    graph = reader.graph
    with graph.inserting_before(reader), faking(mode_of(source.meta["val"])):
        clone = graph.create_node(
            "call_function", aten.clone.default, (source,), name=f"{source.name}_for_{reader.name}"
        )
        clone.meta.update(val=source.meta["val"].detach().clone(), origin=origin_of(reader))
    return clone
