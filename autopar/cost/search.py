"""Looks for the fastest strategy that fits in memory.

Every figure comes from the simulator, on a plan that the real passes made. That takes a second for a large model, so
the search goes in stages: the layout of the state, then one knob at a time, then the use of the memory that is left.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..errors import Error, StrategyError
from ..ir import Plan
from ..strategy.options import CHOICES, MAX_RANKS, AutoStrategy, Strategy
from ..strategy.units import MIB, format_bytes
from .budget import spend
from .hardware import Hardware
from .memory import OPTIMIZERS
from .pipeline_search import mention_pipeline, try_pipelines
from .recomputation import LayerCost, cheapest_layers, layer_costs
from .regions import RegionCosts
from .step import Prediction, predict_with

__all__ = ["Candidate", "Outcome", "Search", "Sketcher"]

#: A smaller gain is within the model's error, and no reason to leave a default.
_WORTHWHILE = 0.005
#: With more tensors than this a simulation takes seconds, and only the best layout is refined.
_MANY_PARAMETERS = 400
_BUCKETS_MB = (0, 2, 8, 32, 128, 512)
_PREFETCHES = (0, 1, 2, 4, 8)
#: What to give up when a layout nearly fits, the least harmful first.
_FRUGAL: tuple[dict[str, Any], ...] = (
    {"grad_bucket_mb": 2, "param_bucket_mb": 2},
    {"grad_bucket_mb": 2, "param_bucket_mb": 2, "prefetch": 0},
    {"grad_bucket_mb": 0, "param_bucket_mb": 0, "overlap": False},
)


class Sketcher(Protocol):
    """The passes, as the search sees them. They raise an `autopar.Error` for what cannot take effect."""

    rows: int  # of the example

    def front(self, strategy: Strategy, world_size: int) -> Plan:
        """The plan as far as its regions."""

    def finish(self, front: Plan) -> Plan: ...

    def pipelined(self, strategy: Strategy, world_size: int) -> Plan:
        """A pipeline's whole plan. Its strategy names the cuts that were chosen."""

    def forbids_splitting(self, error: Error) -> bool: ...

    def balance(self, seconds: Sequence[float], placement: Sequence[int], microbatches: int) -> Sequence[int]: ...


@dataclass(frozen=True)
class Candidate:
    strategy: Strategy
    seconds: float
    peak: int  # however slow the links are
    exposed: float  # seconds of communication that computation does not hide
    bubble: float = 0


@dataclass(frozen=True)
class Outcome:
    best: Candidate
    tried: tuple[Candidate, ...]
    notes: tuple[str, ...] = ()


class Search:
    def __init__(self, auto: AutoStrategy, world_size: int, sketcher: Sketcher, costs: RegionCosts) -> None:
        self.auto, self.world_size, self.sketcher, self.costs = auto, world_size, sketcher, costs
        self.optimizer = OPTIMIZERS["adamw"]
        self.hardware: Hardware = costs.hardware
        self.limit = int(auto.memory_limit or self.hardware.memory)
        self.tried: dict[Strategy, Candidate] = {}
        self.notes: list[str] = []
        self._unspent: dict[Strategy, Candidate | None] = {}
        self.refusal: Error | None = None

    def run(self) -> Outcome:
        for finalist in self._layouts() if self.auto.pipeline == 1 else ():
            self._spend_memory(self._tune(finalist))
        if self.auto.any_pipeline or self.auto.pipeline > 1:
            try_pipelines(self)
        elif "pipeline" not in self.auto.pinned:
            mention_pipeline(self)
        if (best := self.best()) is None:
            raise self._nothing_fits()
        return Outcome(best, tuple(self.tried.values()), tuple(dict.fromkeys(self.notes)))

    def best(self) -> Candidate | None:
        fitting = [candidate for candidate in self.tried.values() if self.fits(candidate)]
        return _fastest(fitting) if fitting else None

    def make(self, base: Strategy | None = None, **choices: Any) -> Strategy | None:
        """`base` with these choices, as far as the user's own leave room for them. None if that is no strategy."""
        fields: dict[str, Any] = (
            (base.to_dict() if base else {"memory_limit": self.limit}) | choices | self.auto.fixed()
        )
        zero, overlap = fields.get("zero", Strategy.zero), fields.get("overlap", True)
        idle = ["param_bucket_mb"] * (zero == 0) + ["prefetch"] * (zero < 3 or not overlap)
        try:
            return Strategy(**{k: v for k, v in fields.items() if k not in idle or k in self.auto.pinned})
        except StrategyError:
            return None

    def predict(self, front: Plan) -> Prediction:
        return predict_with(self.sketcher.finish(front), self.costs, self.optimizer)

    def cost(self, strategy: Strategy | None) -> Candidate | None:
        """With no gathered weights kept for backward. None if the strategy cannot take effect."""
        if strategy is not None and strategy not in self._unspent:
            self._unspent[strategy] = None
            with self._refusals():
                self._unspent[strategy] = self.record(strategy, self.predict(self._front(strategy)))
        return self._unspent[strategy] if strategy else None

    def fits(self, candidate: Candidate | None) -> bool:
        return candidate is not None and candidate.peak <= self.limit

    def _front(self, strategy: Strategy) -> Plan:
        return self.sketcher.front(strategy, self.world_size)

    def record(self, strategy: Strategy, found: Prediction) -> Candidate:
        candidate = Candidate(strategy, found.step_seconds, found.peak_bound, found.exposed_seconds, found.bubble)
        self.tried[strategy] = candidate
        return candidate

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except StrategyError as error:
            self.refusal = self.refusal or error

    def _degrees(self, ranks: int) -> list[int | None]:
        """All ranks, then ever smaller groups that lie within a node or fill whole ones."""
        degrees, last, node = list[int | None]([None]), ranks, self.hardware.node_size
        for degree in range(ranks // 2, 1, -1):
            aligned = degree % node == 0 or node % degree == 0
            if ranks % degree == 0 and aligned and (degree == node or degree * (2 if degree < node else 4) <= last):
                degrees.append(last := degree)
        return degrees

    def _layouts(self) -> list[Candidate]:
        """For each ZeRO stage and shard degree, the least recomputation that fits. Returns the promising ones."""
        choices = [{"zero": z, "shard_degree": d} for z in (1, 2, 3) for d in self._degrees(self.world_size)]
        choices.insert(0 if self.world_size == 1 else len(choices), {"zero": 0})
        layouts = dict.fromkeys(filter(None, (self.make(None, **choice) for choice in choices)))
        found: list[tuple[float, Candidate]] = []
        misses: list[Candidate] = []
        for layout in layouts:
            with self._refusals():
                for strategy in filter(None, (self.make(layout, recompute=policy) for policy in CHOICES["recompute"])):
                    if self._floor(strategy) <= self.limit and (candidate := self.cost(strategy)):
                        if self.fits(candidate):
                            found.append((self._promise(candidate), candidate))
                            break
                        misses.append(candidate)
        # Frugal knobs seldom save time, so they are tried only where a layout that does not fit would have won.
        for tries, miss in enumerate(sorted(misses, key=lambda candidate: candidate.peak)):
            hopeful = not found or (tries < 4 and miss.seconds < 0.98 * min(promise for promise, _ in found))
            if hopeful and (candidate := self._economise(miss.strategy)):
                found.append((self._promise(candidate), candidate))
        found.sort(key=lambda pair: pair[0])
        near = [candidate for promise, candidate in found if promise <= 1.1 * found[0][0]]
        # Two layouts that differ in their degree alone answer to the knobs alike.
        kinds: dict[Any, Candidate] = {}
        for candidate in near:
            kinds.setdefault((candidate.strategy.zero, candidate.strategy.recompute), candidate)
        large = near and len(self._front(near[0].strategy).parameters) > _MANY_PARAMETERS
        return list(kinds.values())[: 1 if large else 2]

    def _economise(self, strategy: Strategy) -> Candidate | None:
        if self.fits(self.cost(self.make(strategy, **_FRUGAL[-1]))):
            return next(c for fields in _FRUGAL if self.fits(c := self.cost(self.make(strategy, **fields))))
        return None

    def _floor(self, strategy: Strategy) -> float:
        """Memory that no knob saves, known without finishing the plan."""
        front = self._front(replace(strategy, recompute="none", recompute_layers=()))
        shards, state, gradients = front.mesh.shard, 0.0, 0.0
        for parameter in front.parameters.values():
            whole = parameter.nbytes / parameter.compute_dtype.itemsize * parameter.dtype.itemsize
            copy = parameter.nbytes if strategy.zero < 3 and shards > 1 else 0
            state += max(copy, whole / shards) + whole / shards * self.optimizer.state * parameter.trainable
        for name in (name for turn in front.order.backward for name in turn.completes):
            gradients += front.parameters[name].nbytes / (shards if strategy.zero >= 2 or strategy.compute_dtype else 1)
        if state + gradients > self.limit:
            return state + gradients
        return state + max(gradients, sum(layer.saved for layer in self.layers(strategy).values()))

    def layers(self, strategy: Strategy) -> dict[str, LayerCost]:
        return layer_costs(self._front(strategy), self.costs)

    def _savings(self, strategy: Strategy) -> dict[str, LayerCost]:
        """For each layer, the time that this recomputation adds and the bytes that it saves."""
        if strategy.recompute == "none" or {"recompute", "recompute_layers"} & self.auto.pinned:
            return {}
        kept, dropped = self.layers(replace(strategy, recompute="none")), self.layers(strategy)
        return {
            name: LayerCost(max(0, dropped[name].seconds - layer.seconds), layer.saved - dropped[name].saved)
            for name, layer in kept.items()
            if name in dropped and layer.saved > dropped[name].saved and name != "inputs"
        }

    def _promise(self, candidate: Candidate) -> float:
        """A guess at the step's time once the memory that is left has been spent."""
        room, savings = self.limit - candidate.peak, self._savings(candidate.strategy).values()
        gain = sum(s.seconds for s in savings) * min(1, room / sum(s.saved for s in savings)) if savings else 0
        if candidate.strategy.zero == 3:
            weights = sum(parameter.nbytes for parameter in self._front(candidate.strategy).parameters.values())
            gain = max(gain, candidate.exposed / 3 * min(1, room / weights))
        return candidate.seconds - gain

    def _tune(self, best: Candidate) -> Candidate:
        """Move each knob while that helps."""
        window = self._front(best.strategy).window / MIB
        sizes = [size for size in _BUCKETS_MB if size == Strategy.grad_bucket_mb or window / 8 <= max(size, 1)]
        knobs: dict[str, Sequence[Any]] = {
            "hierarchical": (False, self.hardware.node_size),
            "grad_bucket_mb": sizes,
            "param_bucket_mb": sizes,
            "prefetch": _PREFETCHES,
            "overlap": (False, True),
        }
        for name, values in knobs.items():
            start = getattr(best.strategy, name)
            # Less overlap can pay only where communication takes the cores from computation.
            less = [v for v in reversed(values) if v < start and (self.hardware.device == "cpu" or "bucket" in name)]
            for direction in ([v for v in values if v > start], less):
                best = self._climb(best, name, direction)
                if getattr(best.strategy, name) != start:
                    break
        return best

    def _climb(self, best: Candidate, name: str, values: Sequence[Any]) -> Candidate:
        for value in values:
            if best.exposed < _WORTHWHILE * best.seconds:
                break
            trial = self.cost(self.make(best.strategy, **{name: value}))
            if trial is None or not self.fits(trial) or _fastest([best, trial]) is best:
                break
            best = trial
        return best

    def _spend_memory(self, candidate: Candidate) -> None:
        """On recomputing fewer layers, or on keeping gathered weights."""
        for strategy in filter(None, (self._recompute_less(candidate), candidate.strategy)):
            best = self.best() or candidate
            hopeful = strategy is not candidate.strategy or candidate.seconds - candidate.exposed < best.seconds
            if strategy.zero == 3 and hopeful:
                self.record(strategy, spend(self._front(strategy), self.predict)[1])

    def _recompute_less(self, candidate: Candidate) -> Strategy | None:
        savings = self._savings(candidate.strategy)
        without = self.cost(self.make(candidate.strategy, recompute="none")) if savings else None
        if without is None or self.fits(without):
            return without.strategy if without else None
        needed = without.peak - self.limit
        for _ in range(3):
            try:
                layers = cheapest_layers(savings, needed)
            except ImportError:
                self.notes.append("Recomputing only some layers needs scipy, from autopar's `auto` extra.")
                return None
            if len(layers) == len(savings):
                return None
            trial = self.cost(self.make(candidate.strategy, recompute_layers=layers))
            if trial is None or self.fits(trial):
                return trial.strategy if trial else None
            needed = sum(savings[name].saved for name in layers) + trial.peak - self.limit
        return None

    def _nothing_fits(self) -> Error:
        choices = ({"zero": zero, "recompute": "full", **_FRUGAL[-1]} for zero in (3, 2, 1, 0))
        tries = (self.cost(self.make(**choice)) for choice in choices if self.auto.pipeline == 1)
        if not (leanest := next(filter(None, tries), None)):
            return self.refusal or StrategyError(f"No strategy agrees with {self.auto!r}.")
        least = min(self.tried.values(), key=lambda candidate: candidate.peak)

        def peak(ranks: int) -> float:
            with contextlib.suppress(StrategyError):
                return self.predict(self.sketcher.front(leanest.strategy, ranks)).peak_bound
            return float("inf")

        ranks = _fewest_ranks(peak, self.world_size, leanest.peak, self.limit)
        way_out = f"It would fit on {ranks:,} ranks." if ranks else "More ranks would not help: use a smaller batch."
        return StrategyError(
            f"No strategy fits in {format_bytes(self.limit)} on {self.world_size:,} ranks. The least memory reachable "
            f"is {format_bytes(least.peak)} ({least.peak:,} bytes), with "
            f"{replace(least.strategy, memory_limit=None)!r}. {' '.join([way_out, *self.notes])}"
        )


def _fastest(candidates: Sequence[Candidate]) -> Candidate:
    """Of those that are as good as the best, the first."""
    least = min(candidate.seconds for candidate in candidates)
    return next(candidate for candidate in candidates if candidate.seconds <= (1 + _WORTHWHILE) * least)


def _fewest_ranks(peak: Callable[[int], float], ranks: int, now: float, limit: int) -> int | None:
    """Double the ranks while that saves memory, then bisect."""
    while now > limit:
        if 2 * ranks > MAX_RANKS or ((doubled := peak(2 * ranks)) >= now and ranks > 1):
            return None
        ranks, now = 2 * ranks, doubled
    too_few = ranks // 2
    while ranks - too_few > max(1, ranks // 32):
        middle = (too_few + ranks) // 2
        too_few, ranks = (too_few, middle) if peak(middle) <= limit else (middle, ranks)
    return ranks
