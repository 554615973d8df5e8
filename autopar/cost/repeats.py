"""Walks a pipeline's body once for all microbatches that give it the same operands. Each later call is one task."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from ..ir import Plan, calls, ops
from ..ir.values import Key
from .memory import Allocation
from .simulator import Task, simulate
from .track import Track
from .transfers import Blocks, Transfers

#: A step of fewer nodes is walked call by call, so that its timeline shows every region.
_MANY_NODES = 100_000


def is_long(plan: Plan) -> bool:
    nodes = sum(len(body.nodes) for program in plan.programs for body in program.bodies.values())
    return nodes * plan.microbatches > _MANY_NODES


class _Effect(NamedTuple):
    """What a call has done. Blocks are known by their place: first those of its operands, and then those it made."""

    seconds: float
    computation_seconds: float
    sent: int
    at_peak: Sequence[int]  # the bytes that it had added, by use
    at_end: Sequence[int]
    read: list[Key]
    blocks: list[Allocation]  # as it left them
    results: dict[Key, int | None]


class RepeatedCalls:
    """Remembers the effects of one rank's calls of bodies."""

    def __init__(self, track: Track, transfers: Transfers, walk: Callable[[fx.Graph, Blocks], Blocks]) -> None:
        self._track, self._transfers, self._walk = track, transfers, walk
        self._effects: dict[Hashable, _Effect] = {}
        self._closed: dict[fx.Graph, bool] = {}

    def call(self, name: str, body: fx.Graph, given: Blocks) -> Blocks:
        """Walk a body. It takes what it reads out of `given`, and returns its results."""
        if body not in self._closed:  # weights and offloaded activations travel beyond the end of a call
            self._closed[body] = all(ops.collective_of(node).redistribution for node in calls(body, ops.start))
        if not self._closed[body]:
            return self._walk(body, given)
        places = _places(given)
        operands = ((key, block and (places[block], block.nbytes, block.holders)) for key, block in given.items())
        if (effect := self._effects.get(key := (name, *operands))) is None:
            self._effects[key], results = self._observe(body, given, places)
            return results
        return self._repeat(name, effect, given, list(places))

    def _observe(self, body: fx.Graph, given: Blocks, places: dict[Allocation, int]) -> tuple[_Effect, Blocks]:
        track, keys, sent = self._track, list(given), self._transfers.sent
        first_task, first_change, computed = len(track.tasks), track.ledger.changes, track.computation_seconds
        results = self._walk(body, given)
        places = _places(results, places)
        effect = _Effect(
            _seconds_alone(track.tasks[first_task:]),
            track.computation_seconds - computed,
            self._transfers.sent - sent,
            *track.ledger.added_since(first_change),
            [key for key in keys if key not in given],
            [replace(block) for block in places],
            {key: places[block] if block else None for key, block in results.items()},
        )
        return effect, results

    def _repeat(self, name: str, effect: _Effect, given: Blocks, blocks: list[Allocation]) -> Blocks:
        track = self._track
        for use, nbytes in sorted(enumerate(effect.at_peak), key=lambda change: change[1]):
            track.ledger.change(use, nbytes)
        track.compute(name, effect.computation_seconds)
        track.compute(f"transfers in {name}", max(0, effect.seconds - effect.computation_seconds), "communication")
        self._transfers.tidy()
        self._transfers.sent += effect.sent
        changes = ((use, end - peak) for use, (peak, end) in enumerate(zip(effect.at_peak, effect.at_end)))
        for use, nbytes in sorted(changes, key=lambda change: change[1]):
            track.ledger.change(use, nbytes)
        for key in effect.read:
            del given[key]
        for block, left in zip(blocks, effect.blocks):
            block.holders = left.holders
        blocks += (Allocation(left.use, left.nbytes, left.holders) for left in effect.blocks[len(blocks) :])
        return {key: None if place is None else blocks[place] for key, place in effect.results.items()}


def _places(blocks: Blocks, known: Any = ()) -> dict[Allocation, int]:
    """Number the distinct blocks, after those that are `known`."""
    return {block: place for place, block in enumerate(dict.fromkeys([*known, *filter(None, blocks.values())]))}


def _seconds_alone(tasks: Sequence[Task]) -> float:
    keys = {task.key for task in tasks}
    return simulate(task._replace(needs=[need for need in task.needs if need in keys]) for task in tasks).makespan
