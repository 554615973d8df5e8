"""Refines a strategy: hierarchy, buckets, prefetch and overlap, or a pipeline's stages and microbatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..strategy import Strategy
from ..strategy.units import MIB
from .fitting import fit
from .sketches import team_of
from .trials import WORTHWHILE, Candidate, Trials, improves

_BUCKETS_MB = (0, 2, 8, 32, 128, 512)
_PREFETCHES = (0, 1, 2, 4, 8)
#: A layout that is this much slower than the best is not refined.
HOPELESS = 1.1
#: A pipeline that is idle for this share of a step is tried with more stages for a rank, up to so many.
_IDLE, _MOST_STAGES = 0.03, 8


def tune_the_best(trials: Trials) -> None:
    """Refine the best two kinds of layout, or of a deep model the best alone, and the best two pipelines."""
    fitting = sorted((each for each in trials.considered() if each.fits), key=lambda each: each.pace)
    kinds: dict[Any, Candidate] = {}
    for each in filter(None, [trials.best(), *fitting]) if fitting else ():
        if each.pace <= HOPELESS * fitting[0].pace:
            kinds.setdefault((team_of(each.strategy), each.strategy.zero, each.strategy.pipeline), each)
    pipelines = [each for each in kinds.values() if each.strategy.pipeline > 1]
    for candidate in dict.fromkeys(list(kinds.values())[: 1 if trials.sketcher.gap else 2] + pipelines[:1]):
        (_tune_pipeline if candidate.strategy.pipeline > 1 else _tune)(trials, candidate)
    _tune_the_idlest(trials, [each for each in fitting if each.strategy.pipeline > 1 and each not in pipelines[:1]])


def _tune_the_idlest(trials: Trials, pipelines: Sequence[Candidate]) -> None:
    """Refine the pipeline that would be the best if it were never idle. More stages may take most of that time away."""

    def busy_pace(candidate: Candidate) -> float:
        return candidate.pace * (1 - candidate.step.idle / candidate.step.seconds)

    best, hopeful = trials.best(), min(pipelines, key=busy_pace, default=None)
    if best and hopeful and busy_pace(hopeful) < best.pace:
        _tune_pipeline(trials, hopeful)


def _tune_pipeline(trials: Trials, best: Candidate) -> None:
    depth, count = best.strategy.pipeline, best.strategy.microbatches or 0
    start, most = best.strategy.stages_per_rank or 1, trials.sketcher.layer_count // depth
    best = _climb(trials, best, "stages_per_rank", [1], schedule="auto")
    if best.strategy.stages_per_rank == start and best.step.idle >= _IDLE * best.step.seconds:
        # Some numbers share the layers out unevenly, so one that does not help says nothing of the next.
        for stages in sorted(each for each in {4, min(most, _MOST_STAGES)} if start < each <= most):
            best = _climb(trials, best, "stages_per_rank", [stages], schedule="auto")
    fewer = [depth * splits for splits in (4, 2, 1) if depth * splits < count]
    _climb(trials, best, "microbatches", fewer, schedule="auto")


def _tune(trials: Trials, best: Candidate) -> None:
    """Move each knob while that helps."""
    window = trials.sketcher.fronts(trials.request(best.strategy))[0].window / MIB
    sizes = [size for size in _BUCKETS_MB if size == Strategy.grad_bucket_mb or window / 8 <= max(size, 1)]
    # What reaches over several layers would not show in a plan that has few.
    is_abridged = trials.sketcher.gap is not None
    sizes = [size for size in sizes if not is_abridged or size <= max(window, Strategy.grad_bucket_mb)]
    knobs: dict[str, Sequence[Any]] = {
        "hierarchical": (False, trials.hardware.node_size),
        "grad_bucket_mb": sizes,
        "param_bucket_mb": sizes,
        "prefetch": _PREFETCHES[: 3 if is_abridged else None],
        "overlap": (False, True),
    }
    for name, values in knobs.items():
        start = getattr(best.strategy, name)
        # Less overlap can pay only where communication takes the cores from computation.
        less = [v for v in reversed(values) if v < start and (trials.hardware.device == "cpu" or "bucket" in name)]
        for direction in ([v for v in values if v > start], less):
            if best.step.exposed >= WORTHWHILE * best.step.seconds:
                best = _climb(trials, best, name, direction)
            if getattr(best.strategy, name) != start:
                break


def _climb(trials: Trials, best: Candidate, name: str, values: Sequence[Any], **others: Any) -> Candidate:
    for value in values:
        trial = fit(trials, trials.make(best.strategy, **{name: value}, **others))
        if trial is None or not improves(trial, best):
            break
        best = trial
    return best
