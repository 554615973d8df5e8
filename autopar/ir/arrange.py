"""Interleave a graph's collectives with its regions."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import fx

from . import ops
from .ops import Purpose, collective_of
from .redistribution import Delivery
from .rewrite import calls, reorder


def arrange(graph: fx.Graph, sequence: Sequence[fx.Node] | None = None, *, ahead: int = 0, behind: float = 0) -> None:
    """Reorder a graph that has no frees yet. Regions keep their order; collectives start in that of `sequence`.

    A gather starts once less than `ahead` bytes lie between it and what the next region reads, and is waited for at its
    first reader. A reduction starts once its gradients exist, and is waited for when `behind` more bytes have started.

    Transfers of activations keep their places, as regions do. So do the starts of gathers in a graph that calls
    bodies: a schedule has placed them. A collective that is `due` between two deliveries starts there, unless it is a
    gather that starts ahead. So all ranks start both kinds in one order, whatever their regions.
    """
    scheduled = bool(calls(graph, ops.call))
    starts = calls(graph, ops.start) if sequence is None else sequence
    arranger = _Arranger([node for node in starts if not _is_fixed(node)], 0 if scheduled else ahead, behind)
    arranger.placed.update(dict.fromkeys(graph.find_nodes(op="placeholder")))
    for node in graph.nodes:
        if _is_fixed(node):
            arranger.run(node)
        elif scheduled and node in arranger.position and not collective_of(node).reduces:
            arranger.start_through(arranger.position[node])
    arranger.finish(graph)
    reorder(graph, arranger.placed)


def _is_fixed(node: fx.Node) -> bool:
    """Whether a node keeps its place among the others that do."""
    if node.target in (ops.start, ops.wait):
        handle = node if node.target is ops.start else node.all_input_nodes[0]
        return collective_of(handle).purpose is Purpose.ACTIVATION
    return node.target in ops.ORDERED


def _due(start: fx.Node) -> Any:
    return collective_of(start).due


class _Arranger:
    def __init__(self, sequence: list[fx.Node], ahead: int, behind: float) -> None:
        self.sequence, self.ahead, self.behind = sequence, ahead, behind
        self.position: dict[object, int] = {node: index for index, node in enumerate(sequence)}
        self.nbytes = {node: collective_of(node).nbytes for node in sequence}
        self.placed: dict[fx.Node, None] = {}
        self.started = 0  # how much of the sequence is placed
        self.needed = -1  # the last gather that a region has read
        self.gathering: deque[fx.Node] = deque()
        self.reducing: deque[fx.Node] = deque()
        self.reducing_bytes = 0
        self.awaited: dict[fx.Node, list[fx.Node]] = {}
        self.unreduced = deque(node for node in sequence if collective_of(node).reduces)  # not started yet
        self.deliveries = 0  # that have started
        self.timed = deque(sorted((node for node in sequence if _due(node) is not None), key=_due))

    def run(self, region: fx.Node) -> None:
        # A stage's gradients all leave at once. Those of the stage before have had time, and hold as much memory.
        while region.target is ops.unpack and self.reducing and self.behind < math.inf:
            self.end_reduction()
        handles = [node.args[0] for node in self.unplaced(region) if node.target is ops.wait]
        if delivers := region.target is ops.start and isinstance(collective_of(region).redistribution, Delivery):
            while self.timed and _due(self.timed[0]) <= self.deliveries:
                self.start_through(self.position[node := self.timed.popleft()])
                handles += [node] * (not collective_of(node).reduces)
        self.needed = needed = max([self.needed, *(self.position.get(handle, -1) for handle in handles)])
        self.start_through(needed)
        early = self.ahead and sum(self.nbytes[node] for node in self.gathering if self.position[node] > needed)
        while self.started < len(self.sequence) and not collective_of(node := self.sequence[self.started]).reduces:
            if early >= self.ahead:
                break
            early += self.nbytes[node]
            self.start_through(self.started)
        # In order, so that a bucket which only other ranks read is not held until the end.
        while self.gathering and self.position[self.gathering[0]] <= needed:
            self.wait(self.gathering.popleft())
        self.place(region)
        self.deliveries += delivers
        self.start_reductions()

    def start_reductions(self) -> None:
        while self.unreduced and self.is_ready(self.unreduced[0]):
            self.start_through(self.position[self.unreduced[0]])
        while self.reducing and self.reducing_bytes - self.nbytes[self.reducing[0]] >= self.behind:
            self.end_reduction()

    def is_ready(self, reduction: fx.Node) -> bool:
        """Whether all regions that make a reduction's gradients are placed."""
        if (_due(reduction) or 0) > self.deliveries:
            return False
        if reduction not in self.awaited:
            self.awaited[reduction] = [source for source in self.unplaced(reduction) if source.target in ops.ORDERED]
        regions = self.awaited[reduction]
        while regions and regions[-1] in self.placed:
            regions.pop()
        return not regions

    def end_reduction(self) -> None:
        self.reducing_bytes -= self.nbytes[self.reducing[0]]
        self.wait(self.reducing.popleft())

    def finish(self, graph: fx.Graph) -> None:
        self.start_through(len(self.sequence) - 1)
        for node in graph.nodes:
            if node.op != "output":
                self.place(node)

    def start_through(self, index: int) -> None:
        while self.started <= index:
            node = self.sequence[self.started]
            self.started += 1
            self.place(node)
            if collective_of(node).reduces:
                self.reducing.append(self.unreduced.popleft())
                self.reducing_bytes += self.nbytes[node]
            else:
                self.gathering.append(node)

    def wait(self, handle: fx.Node) -> None:
        for user in handle.users:
            if user.target is ops.wait:
                self.place(user)

    def unplaced(self, node: fx.Node) -> list[fx.Node]:
        """What must still be placed before this node, as far back as the nearest regions and starts."""
        found, todo = dict[fx.Node, None](), list(node.all_input_nodes)
        while todo:
            source = todo.pop()
            if source not in self.placed and source not in found:
                found[source] = None
                if source.target is not ops.start and source.target not in ops.ORDERED:
                    todo += source.all_input_nodes
        return list(found)

    def place(self, node: fx.Node) -> None:
        if node in self.placed:
            return
        for source in node.all_input_nodes:
            self.place(source)
        if node in self.placed:  # as a follower of one of its sources
            return
        self.placed[node] = None
        for user in node.users:
            if self.follows(user):
                self.place(user)

    @staticmethod
    def follows(node: fx.Node) -> bool:
        """Whether a node belongs right after its source: a gradient is cast or added up at once, to free it early."""
        if node.target is operator.getitem:
            return True
        return node.target in (ops.apply, ops.accumulate) and ops.value_of(node).role is ops.Role.GRADIENT
