"""The search's outer loop: the degrees of expert, tensor and context parallelism, one at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..analysis.experts.products import products_by_layer
from ..cost.step import predict_call
from ..errors import Error
from ..strategy.options import GROUPS, MAX_CONTEXT, MAX_EXPERT, Strategy, sharers_of
from .layouts import best_layout
from .pipelines import microbatch_of
from .sketches import team_of
from .trials import Candidate, Trials, improves

#: Splitting layers is not tried unless it could save this share of a step.
_HEADROOM = 0.03


class _Floor(NamedTuple):
    """A team's seconds for a row if memory were free, and weights and gradients travelled at once."""

    pace: float
    exposed: float  # those in which it waits for its own members


class Teams:
    """Moves one degree at a time from the best team so far, for as long as that helps."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._best: Candidate | None = None
        self._floors: dict[Any, _Floor | None] = {}

    def explore(self) -> None:
        trials = self._trials
        if not (start := _plainest(trials)):
            return
        self._start, self._team, self._best = start, start, None
        has_experts = bool(products_by_layer(trials.sketcher.capture.trace.graph))
        upwards, downwards = self._expert_degrees() if has_experts else ([], [])
        # Under ZeRO alone, a deep mixture would gather all experts of each layer. That is tried only as a last resort.
        if trials.sketcher.gap:
            self._climb("expert", upwards)
        if self._best is None:
            self._best = best_layout(trials, start)
            self._climb("expert", upwards)
        if self._team is start:
            self._climb("expert", downwards)
        if trials.sharing:
            self._climb("tensor", self._tensor_degrees(), shared_batch=True)
            if self._best is None:  # the global batch has fewer rows than there are nodes
                self._team = (
                    trials.make(self._team, tensor=max([1, *self._tensor_degrees()]), shared_batch=True) or start
                )
            self._climb("context", [2**power for power in range(1, MAX_CONTEXT.bit_length())])
        # With their own batches, members save nothing but weights and their traffic.
        if not self._team.shared_batch and self._is_held_back_by_weights():
            self._climb("tensor", self._tensor_degrees())

    def leaves_room(self, candidate: Candidate, share: float) -> bool:
        """Whether a candidate is slower by this share than a rank that only computes."""
        floor = self._floor(self._start)
        return floor is None or candidate.pace > (1 + share) * floor.pace

    def _is_held_back_by_weights(self) -> bool:
        best, floor = self._best, self._floor(self._team)
        if not (best and best.fits and floor):
            return True
        return best.step.exposed / best.step.seconds - floor.exposed / best.pace >= _HEADROOM

    def _tensor_degrees(self) -> list[int]:
        """Those that keep a group within a node. If nothing fits yet, the largest comes first."""
        node, ranks = self._trials.hardware.node_size, self._trials.world_size
        if node == 1:  # all links are alike, so a group may as well span nodes
            node = 8
        sizes = [size for size in range(2, node + 1) if ranks % size == 0 and (node % size == 0 or ranks <= node)]
        return sizes if self._best and self._best.fits else sizes[::-1]

    def _expert_degrees(self) -> tuple[list[int], list[int]]:
        """Those from a node's size up, and those below it."""
        node, ranks = self._trials.hardware.node_size, self._trials.world_size
        sizes = [size for size in range(2, min(ranks, MAX_EXPERT) + 1) if ranks % size == 0]
        return [size for size in sizes if size % node == 0], [size for size in sizes[::-1] if size < node]

    def _climb(self, field: str, degrees: Sequence[int], **others: Any) -> None:
        """Try degrees in turn, until one is no better than the best so far."""
        trials, base = self._trials, self._team
        if field in trials.auto.pinned or (trials.auto.shared_batch and not trials.sharing and field != "expert"):
            return
        if field in GROUPS and field not in trials.groups:
            return
        if trials.sketcher.has_parameter_hooks:  # they need the gradient of a rank's own batch
            return
        for degree in degrees:
            if self._best and self._best.fits and not self.leaves_room(self._best, _HEADROOM):
                return
            team = trials.make(base, **{field: degree}, **others)
            if team is None or not trials.batching.accumulations(team):
                continue
            if not self._may_win(team):
                if degree < degrees[-1]:  # a larger group would only send more
                    return
                continue
            found = best_layout(trials, team)
            if improves(found, self._best):
                self._team, self._best = team, found
            elif self._best and (self._best.fits or degree > degrees[-1]):
                return

    def _may_win(self, team: Strategy) -> bool:
        floor, best = self._floor(team), self._best
        return floor is not None and not (best and best.fits and best.pace <= floor.pace)

    def _floor(self, team: Strategy) -> _Floor | None:
        """None if the team is refused."""
        if (key := team_of(team)) not in self._floors:
            self._floors[key] = None
            with contextlib.suppress(Error):  # for the team that was asked for, a layout will raise it again
                self._floors[key] = self._under_no_sync(team)
        return self._floors[key]

    def _under_no_sync(self, team: Strategy) -> _Floor:
        trials, sketcher = self._trials, self._trials.sketcher
        calls = trials.batching.accumulations(team)
        rows = trials.batching.rows(replace(team, assumed_accumulation=calls[:4][-1])) if calls else 1
        policy = team.recompute if trials.auto.pinned & {"recompute", "recompute_layers"} else "auto"
        request = microbatch_of(replace(team, recompute=policy), trials.world_size, rows)
        front = sketcher.fronts(request)[0]
        call = predict_call(sketcher.finished(front), sketcher.costs(front, request.rows), last=False)
        seconds = dict.fromkeys(sketcher.layers(request), 0.0)
        for (label, _), passage in call.layers.items():
            if label in seconds:
                seconds[label] += passage.seconds
        pace = sum(sketcher.of_all(seconds)) * sharers_of(team) / request.rows
        return _Floor(pace, pace * call.exposed_seconds / call.step_seconds)


def _plainest(trials: Trials) -> Strategy | None:
    """The strategy that has no more than the pinned fields need."""
    pipelines = (1, 2) if trials.auto.any_pipeline else (1,)
    contexts = (1, 2) if trials.auto.any_sharing else (1,)
    for context, pipeline, zero in itertools.product(contexts, pipelines, (1, 3)):
        if strategy := trials.make(recompute="full", zero=zero, pipeline=pipeline, context=context):
            return strategy
    return None
