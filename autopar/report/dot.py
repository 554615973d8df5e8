"""A plan's graphs in Graphviz's DOT language."""

from __future__ import annotations

from torch import fx

from ..ir import Plan, ops
from ..ir.text import named_graphs, statements

__all__ = ["dot"]

_FILLS = {ops.run: "#bcd7f5", ops.call: "#bcd7f5", ops.start: "#fbdcae", ops.wait: "#fdeed7"}


def dot(plan: Plan) -> str:
    """Draw a plan in DOT, with one cluster for each graph. Arrows carry values; frees are left out."""
    lines = ["digraph plan {", '  node [shape=box, style="filled,rounded", fontname="Helvetica"];']
    for index, (name, graph) in enumerate(named_graphs(plan).items()):
        lines += [f"  subgraph cluster_{index} {{", f"    label={_quoted(name)};"]
        drawn: dict[fx.Node, str] = {}
        for node, results, callee, arguments, comment in statements(plan, graph):
            if node.target is ops.free:
                continue
            own = drawn[node] = f"n{index}_{len(drawn)}"
            label = [f"{callee} {arguments[0]}", *results] if node.target in (ops.start, ops.call) else [callee]
            fill = _FILLS.get(node.target, "#f0f1f3")  # type: ignore[arg-type]
            lines.append(f'    {own} [label={_quoted(*label, comment)}, fillcolor="{fill}"];')
            # A value that is not drawn is a placeholder, or one result of a node that is.
            sources = (s for read in node.all_input_nodes for s in ([read] if read in drawn else read.all_input_nodes))
            lines += [f"    {drawn[source]} -> {own};" for source in dict.fromkeys(sources) if source in drawn]
        lines.append("  }")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines if line)
    return '"' + "\\n".join(escaped) + '"'
