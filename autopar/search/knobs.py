"""The search's second stage: hierarchy, buckets, prefetch and overlap, one at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..strategy import Strategy
from ..strategy.units import MIB
from .trials import WORTHWHILE, Candidate, Trials, fastest

_BUCKETS_MB = (0, 2, 8, 32, 128, 512)
_PREFETCHES = (0, 1, 2, 4, 8)


def tune(trials: Trials, best: Candidate) -> Candidate:
    """Move each knob while that helps."""
    window = trials.front(best.strategy).window / MIB
    sizes = [size for size in _BUCKETS_MB if size == Strategy.grad_bucket_mb or window / 8 <= max(size, 1)]
    knobs: dict[str, Sequence[Any]] = {
        "hierarchical": (False, trials.hardware.node_size),
        "grad_bucket_mb": sizes,
        "param_bucket_mb": sizes,
        "prefetch": _PREFETCHES,
        "overlap": (False, True),
    }
    for name, values in knobs.items():
        start = getattr(best.strategy, name)
        # Less overlap can pay only where communication takes the cores from computation.
        less = [v for v in reversed(values) if v < start and (trials.hardware.device == "cpu" or "bucket" in name)]
        for direction in ([v for v in values if v > start], less):
            best = _climb(trials, best, name, direction)
            if getattr(best.strategy, name) != start:
                break
    return best


def _climb(trials: Trials, best: Candidate, name: str, values: Sequence[Any]) -> Candidate:
    for value in values:
        if best.exposed < WORTHWHILE * best.seconds:
            break
        trial = trials.cost(trials.make(best.strategy, **{name: value}))
        if trial is None or not trials.fits(trial) or fastest([best, trial]) is best:
            break
        best = trial
    return best
