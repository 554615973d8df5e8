"""The search's first stage: the ZeRO stage, the shard degree, and the least recomputation with which they fit."""

from __future__ import annotations

from typing import Any

from ..cost.memory import gradient_bytes, resting
from ..strategy.options import Strategy
from .spending import promise
from .trials import POLICIES, Candidate, Trials

#: With more tensors than this a simulation takes seconds, and only the best layout is refined.
_MANY_PARAMETERS = 400
#: What to give up when a layout nearly fits, the least harmful first.
_FRUGAL: tuple[dict[str, Any], ...] = (
    {"grad_bucket_mb": 2, "param_bucket_mb": 2},
    {"grad_bucket_mb": 2, "param_bucket_mb": 2, "prefetch": 0},
    {"grad_bucket_mb": 0, "param_bucket_mb": 0, "overlap": False},
)


def promising_layouts(trials: Trials) -> list[Candidate]:
    """The layouts that are worth refining, the best first."""
    found: list[tuple[float, Candidate]] = []
    misses: list[Candidate] = []
    for layout in _layouts(trials):
        with trials.refusals():
            for strategy in filter(None, (trials.make(layout, recompute=policy) for policy in POLICIES)):
                if _may_fit(trials, strategy) and (candidate := trials.cost(strategy)):
                    if trials.fits(candidate):
                        found.append((promise(trials, candidate), candidate))
                        break
                    misses.append(candidate)
    # Frugal knobs seldom save time, so they are tried only where a layout that does not fit would have won.
    for tries, miss in enumerate(sorted(misses, key=lambda candidate: candidate.peak)):
        hopeful = not found or (tries < 4 and miss.seconds < 0.98 * min(seconds for seconds, _ in found))
        if hopeful and (candidate := _economise(trials, miss.strategy)):
            found.append((promise(trials, candidate), candidate))
    found.sort(key=lambda pair: pair[0])
    # Two layouts that differ in their degree alone answer to the knobs alike.
    kinds: dict[Any, Candidate] = {}
    for seconds, candidate in found:
        if seconds <= 1.1 * found[0][0]:
            kinds.setdefault((candidate.strategy.zero, candidate.strategy.recompute), candidate)
    large = kinds and len(trials.front(trials.plain()).parameters) > _MANY_PARAMETERS
    return list(kinds.values())[: 1 if large else 2]


def try_leanest(trials: Trials) -> None:
    """Simulate the strategies that need least memory. Padding can make a smaller shard degree the leaner one."""
    layouts = _layouts(trials)
    for layout in layouts:
        if layout.zero == max(other.zero for other in layouts):
            trials.cost(trials.make(layout, recompute="full", **_FRUGAL[-1]))


def _layouts(trials: Trials) -> list[Strategy]:
    choices = [{"zero": zero, "shard_degree": degree} for zero in (1, 2, 3) for degree in _degrees(trials)]
    choices.insert(0 if trials.world_size == 1 else len(choices), {"zero": 0})
    # With `recompute_layers` pinned, a layout alone is no strategy.
    return list(dict.fromkeys(filter(None, (trials.make(None, **choice, recompute="full") for choice in choices))))


def _degrees(trials: Trials) -> list[int | None]:
    """All ranks, then ever smaller groups that lie within a node or fill whole ones."""
    ranks, node = trials.world_size, trials.hardware.node_size
    degrees, last = list[int | None]([None]), ranks
    for degree in range(ranks // 2, 1, -1):
        aligned = degree % node == 0 or node % degree == 0
        if ranks % degree == 0 and aligned and (degree == node or degree * (2 if degree < node else 4) <= last):
            degrees.append(last := degree)
    return degrees


def _economise(trials: Trials, strategy: Strategy) -> Candidate | None:
    if trials.fits(trials.cost(trials.make(strategy, **_FRUGAL[-1]))):
        return next(filter(trials.fits, (trials.cost(trials.make(strategy, **fields)) for fields in _FRUGAL)))
    return None


def _may_fit(trials: Trials, strategy: Strategy) -> bool:
    """Whether the memory that no knob saves fits. That is known without finishing a plan."""
    placed = trials.placed(strategy)
    state = sum(resting(placed, placed.parameters.values(), trials.optimizer))
    trained = [placed.parameters[name] for access in placed.order.backward for name in access.completes]
    if state + gradient_bytes(placed, trained, reduced=True) > trials.limit:
        return False
    layers = trials.layers(strategy.recompute, strategy.recompute_layers)
    return state + sum(layer.saved for layer in layers.values()) <= trials.limit
