"""Decides when each value dies."""

from __future__ import annotations

import operator

from torch import fx

from ...ir import Plan, Role, ops, value_of
from ...ir.plan import Progress
from ...torch_compat.graphs import call_node
from ..registry import register_pass


@register_pass("plan_memory")
def plan_memory(plan: Plan) -> None:
    """Free every value after its last reader, so that the allocator reuses its memory for the next.

    Needs: graphs in their final order.
    Leaves: each value freed once, unless it is returned or outlives the call. A collective reads until its wait.
    """
    for graph in plan.graphs():
        insert_frees(graph)
    plan.progress |= Progress.FREES


def insert_frees(graph: fx.Graph) -> None:
    last_reader: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.target is ops.wait:
            last_reader |= dict.fromkeys(node.all_input_nodes[0].all_input_nodes, node)
        for source in node.all_input_nodes:
            if source in last_reader:
                last_reader[source] = node
        if node.op == "output":  # a collective that another graph waits for holds on to its operands
            for handle in (source for source in node.all_input_nodes if source.target is ops.start):
                last_reader |= dict.fromkeys(handle.all_input_nodes, node)
        elif node.target is not ops.free and node.target not in ops.YIELDING:
            last_reader[node] = node

    dying: dict[fx.Node, list[fx.Node]] = {}
    for node, reader in last_reader.items():
        if (
            reader.op == "output"
            or reader.target is ops.free
            or ops.is_lasting(node)
            or value_of(node).role is Role.HANDLE
        ):
            continue
        after = reader.next
        while after.target is operator.getitem or after.op == "placeholder":
            after = after.next
        dying.setdefault(after, []).append(node)
    for after, nodes in dying.items():
        with graph.inserting_before(after):
            call_node(graph, ops.free, tuple(nodes))
