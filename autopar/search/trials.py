"""The strategies that a search has simulated, and the means to simulate more."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import Error, StrategyError
from ..strategy.options import GROUPS, AutoStrategy, Strategy, sharers_of
from .batches import Batching
from .estimates import Estimate, estimate
from .pipelines import PipelineEstimates
from .sketches import Request, Sketcher

#: A smaller gain is within the model's error, and no reason to leave a default.
WORTHWHILE = 0.005


@dataclass(frozen=True)
class Candidate:
    """A simulated strategy."""

    strategy: Strategy
    step: Estimate
    rows: int  # in a call
    excess: float  # the bytes by which it is over the device's limit and the host's

    @property
    def fits(self) -> bool:
        return not self.excess

    @property
    def pace(self) -> float:
        """A rank's seconds for each row. Steps cannot be compared, since sharing a batch changes their size."""
        return self.step.seconds * sharers_of(self.strategy) / (self.rows * self.strategy.assumed_accumulation)


def best_of(candidates: Iterable[Candidate | None]) -> Candidate | None:
    """The first candidate that fits and is within `WORTHWHILE` of the fastest, or else the one that needs least."""
    found = list(filter(None, candidates))
    if not (fitting := [candidate for candidate in found if candidate.fits]):
        return min(found, key=lambda candidate: candidate.excess, default=None)
    least = min(candidate.pace for candidate in fitting)
    return next(candidate for candidate in fitting if candidate.pace <= (1 + WORTHWHILE) * least)


def improves(candidate: Candidate | None, on: Candidate | None) -> bool:
    return best_of([on, candidate]) is not on


class Trials:
    """Simulates strategies for one search, and remembers the results."""

    def __init__(self, auto: AutoStrategy, batching: Batching, sketcher: Sketcher) -> None:
        self.auto, self.batching, self.sketcher = auto, batching, sketcher
        self.world_size, self.hardware = batching.world_size, sketcher.hardware
        self.limit = int(auto.memory_limit or self.hardware.memory)
        self.tried: dict[Strategy, Candidate] = {}
        #: What has been planned in full. If that was refused, it is no longer among those tried.
        self.confirmed: set[Strategy] = set()
        self.notes: list[str] = []
        #: The error of the first strategy that could not take effect.
        self.refusal: Error | None = None
        #: What is considered. A pipeline `splits` a rank's batch until a plan has shown that it cannot.
        self.pipelines, self.sharing, self.splits = auto.any_pipeline, auto.any_sharing, sketcher.resizes
        # A script that may run in one kind of group runs in any, and one for a global batch is yet to be written.
        self.groups = set(GROUPS if auto.shared_batch or auto.tensor * auto.expert > 1 or batching.total else ())
        self.groups |= auto.any_degree
        self._estimates: dict[Request, Estimate | None] = {}
        self._pipelines = PipelineEstimates(sketcher)

    def make(self, base: Strategy | None = None, **choices: Any) -> Strategy | None:
        """`base` with these choices, as far as the user's own leave room for them. None if that is no strategy."""
        fields: dict[str, Any] = (base.to_dict() if base else {"memory_limit": self.limit}) | choices
        fields |= self.auto.fixed()
        if self.auto.outputs_wait_for_pipeline and fields.get("pipeline", 1) == 1:
            fields.pop("outputs", None)
        zero, overlap = fields.get("zero", Strategy.zero), fields.get("overlap", True)
        idle = ["param_bucket_mb"] * (zero == 0) + ["prefetch"] * (zero < 3 or not overlap)
        idle += ["shared_batch"] * (fields.get("tensor", 1) == 1)
        try:
            return Strategy(**{k: v for k, v in fields.items() if k not in idle or k in self.auto.pinned})
        except StrategyError:
            return None

    def request(self, strategy: Strategy, **options: bool) -> Request:
        return Request(strategy, self.world_size, self.batching.rows(strategy), **options)

    def estimate(self, request: Request) -> Estimate | None:
        """Simulate a strategy as it is, with no use of spare memory. None if it cannot take effect."""
        if request not in self._estimates:
            self._estimates[request] = None
            with self.refusals():
                if request.strategy.pipeline > 1:
                    self._estimates[request] = self._pipelines.estimate(*request[:3])
                else:
                    self._estimates[request] = estimate(self.sketcher, request)
        return self._estimates[request]

    def candidate(self, strategy: Strategy, step: Estimate) -> Candidate:
        on_host = max(0, step.on_host - (self.hardware.host_memory or math.inf))
        return Candidate(strategy, step, self.batching.rows(strategy), max(0, step.peak - self.limit) + on_host)

    def record(self, strategy: Strategy, step: Estimate) -> Candidate | None:
        """Note a strategy's figures, unless its whole plan has given better ones."""
        if strategy not in self.confirmed:
            self.tried[strategy] = self.candidate(strategy, step)
        return self.tried.get(strategy)

    def is_considered(self, strategy: Strategy) -> bool:
        if strategy.pipeline > 1:
            if not (self.pipelines or self.auto.pipeline > 1):
                return False
            if not (self.splits or strategy.microbatches == strategy.pipeline or "microbatches" in self.auto.pinned):
                return False
        return self.sharing or self.auto.shared_batch or not strategy.shared_batch

    def considered(self) -> list[Candidate]:
        return [candidate for candidate in self.tried.values() if self.is_considered(candidate.strategy)]

    def best(self) -> Candidate | None:
        return best_of(self.considered())

    @contextlib.contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.refusal = self.refusal or error
