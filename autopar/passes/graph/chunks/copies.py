"""Copies the ops of a backward, for some of its tangents, to another place in the trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator

from torch import fx

from ....analysis.rules import reads_values, rule_for
from ....analysis.tokens import TokenAnalysis, Unchunkable, maker_of, shape_of, tensors_of
from ....ir.aten import (
    OPAQUE,
    Origin,
    aten,
    completed_output,
    has_effect,
    is_number,
    nodes_after,
    origin_of,
    owner,
    written,
)
from ....ir.outline import weights_shown
from ....ir.redistribution import redistribution_of
from ....torch_compat.graphs import call_node
from ..snapshots import snapshot


def with_results(calls: Iterable[fx.Node]) -> list[fx.Node]:
    """These calls and the nodes that take their results apart, in the graph's order."""
    return sorted({node for call in calls for node in (call, *tensors_of(call))})


class Copier:
    """Adds copies before the node `end`. They read copies where there are any, and else what the originals read."""

    def __init__(self, analysis: TokenAnalysis, end: fx.Node, origin: Origin) -> None:
        self.analysis, self.end, self.origin = analysis, end, origin
        self.copies: dict[fx.Node, fx.Node] = {}
        self.added: list[fx.Node] = []

    @functools.cached_property
    def _writers(self) -> list[fx.Node]:
        return [node for node in nodes_after(self.end.prev) if node.target is OPAQUE or written(node)]

    def add(self, node: fx.Node, origin: Origin | None = None) -> None:
        if node > self.end:
            self._require_unwritten(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.source)
        with node.graph.inserting_before(self.end):
            copy = self.copies[node] = call_node(node.graph, node.target, args, kwargs)
        copy.meta.update(val=node.meta["val"], origin=origin or self.origin)
        self.added.append(copy)
        if node in self.analysis.cuts:
            self.analysis.cuts[copy] = self.analysis.cuts[node]

    def _require_unwritten(self, node: fx.Node) -> None:
        """Refuse to run a node before an op that writes what it reads. Eager code may write anything."""
        read = {owner(source) for source in reads_values(node) if not is_number(source)}
        for writer in (writer for writer in self._writers if writer < node):
            if writer.target is OPAQUE or not read.isdisjoint(map(owner, written(writer))):
                raise Unchunkable(f"{node} cannot be computed before {writer}")

    def source(self, node: fx.Node) -> fx.Node:
        """What a copy reads for this node. One that comes after the copies is computed again."""
        if node not in self.copies and node >= self.end:
            if has_effect(node) or rule_for(node.target).product or getattr(node.target, "namespace", "aten") != "aten":
                raise Unchunkable(f"{node} cannot be computed sooner")
            self.add(node)
        return self.copies.get(node, node)

    def add_wide_sources(self, readers: Iterable[fx.Node], exposed: Collection[fx.Node]) -> None:
        """Compute again the wide tensors of forward that these nodes need, from copies of any `exposed` memory."""
        found, todo = set(), [source for reader in readers for source in reader.all_input_nodes]
        while todo:
            tensor = todo.pop()
            if tensor not in found and self.analysis.is_wide(tensor) and not origin_of(tensor).backward:
                found |= {tensor, call := maker_of(tensor)[0]}
                todo += call.all_input_nodes
        snapshots: dict[fx.Node, fx.Node] = {}
        for node in sorted(found):
            for source in set(node.all_input_nodes) - found - snapshots.keys():
                if owner(source) in exposed and not (is_number(source) or weights_shown(source)):
                    snapshots[source] = snapshot(node, source)
            self.add(node)
            for source in snapshots.keys() & set(node.all_input_nodes):
                self.copies[node].replace_input_with(source, snapshots[source])

    def add_without(self, nodes: Iterable[fx.Node], zeros: Collection[fx.Node], flowing: Collection[fx.Node]) -> None:
        """Copy nodes for when some tangents are None. What only those feed gets no copy, and nor does a mark."""
        zero = set(zeros)
        for node in nodes:
            terms = [source for source in node.all_input_nodes if source in flowing]
            others = [source for source in terms if source not in zero]
            if terms and not others:
                zero.add(node)
            elif len(others) == len(terms) and completed_output(node) is None:
                self.add(node)
            elif node.target in (aten.add.Tensor, aten.alias.default) and not node.kwargs and _alike(others[0], node):
                self.copies[node] = self.source(others[0])
            else:
                raise Unchunkable(f"{node.target} joins the gradients of several outputs")

    def calls(self) -> list[fx.Node]:
        """The copies of the analysis's calls."""
        return [node for node in self.added if node in self.analysis.cuts and node.target is not operator.getitem]

    def undo(self) -> None:
        for node in reversed(self.added):
            self.analysis.cuts.pop(node, None)
            node.graph.erase_node(node)


def _alike(first: fx.Node, second: fx.Node) -> bool:
    return first.meta["val"].dtype == second.meta["val"].dtype and shape_of(first) == shape_of(second)


def scalar_sources(entries: Iterable[fx.Node], flowing: Collection[fx.Node]) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Yield each scalar through which all gradient flows to these nodes, and the ops from it to them, nearest first."""
    front, passed = set(entries), list[fx.Node]()
    while front:
        latest = max(front)
        if len(front) == 1 and not isinstance(latest.meta["val"], tuple | list) and set(shape_of(latest)) <= {1}:
            yield latest, passed[::-1]
        if latest.op == "placeholder" or has_effect(latest) or completed_output(latest) is not None:
            return
        if redistribution_of(latest):  # other ranks' gradients flow in here
            return
        front.remove(latest)
        front.update(source for source in reads_values(latest) if source in flowing)
        passed.append(latest)
