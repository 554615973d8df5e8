"""What to tell the user when nothing fits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from ..cost.step import predict
from ..errors import Error, StrategyError
from ..strategy.options import MAX_RANKS
from ..strategy.units import format_bytes
from .trials import Trials


def nothing_fits(trials: Trials) -> Error:
    ranks_now = f"{trials.world_size:,} rank{'s' * (trials.world_size > 1)}"
    if not trials.tried:
        layers = len(trials.layers("none").keys() - {"inputs"})
        return trials.refusal or StrategyError(
            f"No strategy agrees with {trials.auto!r} for a model of {layers} layers on {ranks_now}. Pin fewer fields."
        )
    least = min(trials.tried.values(), key=lambda candidate: candidate.peak)
    # Of the strategies tried, this one gains most from more ranks.
    leanest = min(
        trials.tried.values(),
        key=lambda c: (c.strategy.pipeline, -c.strategy.zero, bool(c.strategy.shard_degree), c.peak),
    )

    strategy = trials.make(leanest.strategy, zero=3) or leanest.strategy

    def peak(ranks: int) -> float:
        with contextlib.suppress(StrategyError):
            if strategy.pipeline > 1:
                return predict(trials.planner.pipelined(strategy, ranks)).peak_bound
            return trials.predict(trials.planner.front(strategy, ranks)).peak_bound
        return math.inf

    if ranks := _fewest_ranks(peak, trials.world_size, leanest.peak, trials.limit):
        way_out = f"It would fit on {ranks:,} ranks."
    else:
        unpin = ", or pin fewer fields" * bool(trials.auto.pinned - {"memory_limit", "compute_dtype"})
        way_out = f"More ranks would not help: use a smaller batch{unpin}."
    return StrategyError(
        f"No strategy fits in {format_bytes(trials.limit)} on {ranks_now}. The least memory reachable "
        f"is {format_bytes(least.peak)} ({least.peak:,} bytes), with "
        f"{replace(least.strategy, memory_limit=None)!r}. {' '.join([way_out, *trials.notes])}"
    )


def _fewest_ranks(peak: Callable[[int], float], ranks: int, now: float, limit: int) -> int | None:
    """About the fewest ranks on which `peak` fits `limit`, or None.

    Doubles them while that saves memory, then bisects.
    """
    while now > limit:
        if 2 * ranks > MAX_RANKS or ((doubled := peak(2 * ranks)) >= now and ranks > 1):
            return None
        ranks, now = 2 * ranks, doubled
    too_few = ranks // 2
    while ranks - too_few > max(1, ranks // 32):
        middle = (too_few + ranks) // 2
        too_few, ranks = (too_few, middle) if peak(middle) <= limit else (middle, ranks)
    return ranks
