"""The strategies that a search has simulated, and the means to simulate more."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..cost.layers import LayerCost, layer_costs
from ..cost.memory import OPTIMIZERS
from ..cost.regions import RegionCosts
from ..cost.step import Prediction, predict_with
from ..driver.settings import mesh_for
from ..errors import Error, StrategyError
from ..ir import Plan
from ..passes.sharding.zero import with_placements
from ..strategy.options import AutoStrategy, Strategy
from .planner import CandidatePlanner

#: A smaller gain is within the model's error, and no reason to leave a default.
WORTHWHILE = 0.005
#: The values of `recompute` to try, the fastest first.
POLICIES = ("auto", "selective", "full")


@dataclass(frozen=True)
class Candidate:
    """A simulated strategy, with its predicted step time and peak bytes."""

    strategy: Strategy
    seconds: float
    peak: int  # however slow the links are
    exposed: float  # seconds of communication that computation does not hide
    bubble: float = 0


def fastest(candidates: Sequence[Candidate]) -> Candidate:
    """The first candidate whose time is within `WORTHWHILE` of the least."""
    least = min(candidate.seconds for candidate in candidates)
    return next(candidate for candidate in candidates if candidate.seconds <= (1 + WORTHWHILE) * least)


class Trials:
    """Simulates strategies for one search, and remembers the results."""

    def __init__(self, auto: AutoStrategy, world_size: int, planner: CandidatePlanner, costs: RegionCosts) -> None:
        self.auto, self.world_size, self.planner, self.costs = auto, world_size, planner, costs
        self.hardware, self.optimizer = costs.hardware, OPTIMIZERS["adamw"]
        self.limit = int(auto.memory_limit or self.hardware.memory)
        self.tried: dict[Strategy, Candidate] = {}
        self.notes: list[str] = []
        #: The error of the first strategy that could not take effect.
        self.refusal: Error | None = None
        self._unspent: dict[Strategy, Candidate | None] = {}
        self._placed: dict[Any, Plan] = {}
        self._layers: dict[Any, dict[str, LayerCost]] = {}

    def make(self, base: Strategy | None = None, **choices: Any) -> Strategy | None:
        """`base` with these choices, as far as the user's own leave room for them. None if that is no strategy."""
        fields: dict[str, Any] = (
            (base.to_dict() if base else {"memory_limit": self.limit}) | choices | self.auto.fixed()
        )
        if self.auto.any_pipeline and fields.get("pipeline", 1) == 1:
            fields.pop("outputs", None)  # they say what a pipeline must return, and without one a call returns all
        zero, overlap = fields.get("zero", Strategy.zero), fields.get("overlap", True)
        idle = ["param_bucket_mb"] * (zero == 0) + ["prefetch"] * (zero < 3 or not overlap)
        try:
            return Strategy(**{k: v for k, v in fields.items() if k not in idle or k in self.auto.pinned})
        except StrategyError:
            return None

    def front(self, strategy: Strategy) -> Plan:
        return self.planner.front(strategy, self.world_size)

    def plain(self, **choices: Any) -> Strategy:
        """A strategy whose regions stand for all layouts', and that no pinned layout can rule out."""
        fixed = self.auto.fixed()
        shared = (
            "compute_dtype",
            "reduce_dtype",
            "passes",
            "overlap",
            *(() if self.auto.any_pipeline else ("outputs",)),
        )
        return Strategy(**{name: fixed[name] for name in shared if name in fixed}, **choices)

    def placed(self, strategy: Strategy) -> Plan:
        """The plain plan with its parameters placed as this strategy would. A pipeline's are not cut into stages."""
        mesh = mesh_for(strategy, self.world_size)
        if (key := (mesh, strategy.zero, strategy.partition)) not in self._placed:
            self._placed[key] = with_placements(replace(self.front(self.plain()), strategy=strategy, mesh=mesh))
        return self._placed[key]

    def layers(self, recompute: str, only: Sequence[str] = ()) -> dict[str, LayerCost]:
        if (recompute, only) not in self._layers:
            front = self.front(self.plain(recompute=recompute, recompute_layers=only))
            self._layers[recompute, only] = layer_costs(front, self.costs)
        return self._layers[recompute, only]

    def predict(self, front: Plan) -> Prediction:
        return predict_with(self.planner.finish(front), self.costs, self.optimizer)

    def cost(self, strategy: Strategy | None) -> Candidate | None:
        """Simulate a strategy, with no gathered weights kept for backward. None if it cannot take effect."""
        if strategy is not None and strategy not in self._unspent:
            self._unspent[strategy] = None
            with self.refusals():
                self._unspent[strategy] = self.record(strategy, self.predict(self.front(strategy)))
        return self._unspent[strategy] if strategy else None

    def record(self, strategy: Strategy, found: Prediction) -> Candidate:
        candidate = Candidate(strategy, found.step_seconds, found.peak_bound, found.exposed_seconds, found.bubble)
        self.tried[strategy] = candidate
        return candidate

    def fits(self, candidate: Candidate | None) -> bool:
        return candidate is not None and candidate.peak <= self.limit

    def best(self) -> Candidate | None:
        fitting = [candidate for candidate in self.tried.values() if self.fits(candidate)]
        return fastest(fitting) if fitting else None

    @contextlib.contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except StrategyError as error:
            self.refusal = self.refusal or error
