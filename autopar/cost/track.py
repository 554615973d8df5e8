"""One rank's part of a simulation: its tasks, their labels, and its memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..ir import ops
from .memory import Allocation, Memory, MemoryTracker
from .simulator import Task, Timeline
from .span import Span


class _Label(NamedTuple):
    name: str
    track: str
    category: str
    first: Hashable
    last: Hashable


class Track:
    """Collects one rank's tasks and allocations.

    `rank` keys the tasks and resources, so that several ranks can share one simulation.
    """

    def __init__(self, rank: int, resting: Memory) -> None:
        self.rank = rank
        self.tasks = [Task((rank, 0), (rank, ops.COMPUTE), 0)]
        self.ledger = MemoryTracker(resting, (rank, 0))
        self.computation_seconds = 0.0
        self._labels: list[_Label] = []

    def new(self, use: int, nbytes: int) -> Allocation:
        return self.ledger.hold(Allocation(use, nbytes))

    def share(self, block: Allocation | None) -> Allocation | None:
        return block and self.ledger.hold(block)

    def task(self, resource: Hashable | None, seconds: float, needs: Sequence[Hashable] = ()) -> Hashable:
        key = self.rank, len(self.tasks)
        self.tasks.append(Task(key, resource and (self.rank, resource), seconds, needs))
        return key

    def compute(self, name: str, seconds: float, category: str = "computation") -> None:
        self.ledger.now = key = self.task(ops.COMPUTE, seconds)
        self.label(name, ops.COMPUTE, category, key, key)
        self.computation_seconds += seconds if category == "computation" else 0

    def follow(self, needs: Sequence[Hashable]) -> None:
        """Make the compute stream wait for these tasks."""
        self.ledger.now = self.task(ops.COMPUTE, 0, needs)

    def label(self, name: str, track: str, category: str, first: Hashable, last: Hashable) -> None:
        self._labels.append(_Label(name, track, category, first, last))

    def spans(self, timeline: Timeline) -> list[Span]:
        """The labelled tasks as spans.

        A track shows one thing at a time, so a span begins no sooner than the one before it ends.
        """
        spans, free_at = [], dict[str, float]()
        for name, track, category, first, last in self._labels:
            start = max(timeline.start[first], free_at.get(track, 0))
            free_at[track] = max(start, timeline.end[last])
            spans.append(Span(name, start, free_at[track] - start, self.rank, track, category))
        return spans
