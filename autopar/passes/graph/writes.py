"""Keeps each write to a buffer with the layer that makes it."""

from __future__ import annotations

import operator
from dataclasses import replace

from torch import fx

from ...ir.aten import aten, origin_of, owner


def write_back_early(graph: fx.Graph) -> None:
    """Tracing leaves a buffer's new value to be copied in at the end of forward, and so on the last stage."""
    writes = {write: owner(write.args[0]) for write in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    last_reader: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes) if writes else ():
        if node.op != "call_function" or origin_of(node).backward:
            continue
        if node in writes:
            after = max(filter(None, (*node.all_input_nodes, last_reader.get(writes[node]))))
            while after.next.target is operator.getitem:
                after = after.next
            if after.op == "call_function":
                node.meta["origin"] = replace(origin_of(after), checkpoint=None)
                if after.next is not node:
                    after.append(node)
        for source in node.all_input_nodes:
            last_reader[owner(source)] = max(node, last_reader.get(owner(source), node))
