"""What to tell the user when nothing fits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from ..errors import Error, StrategyError
from ..strategy.options import MAX_RANKS
from ..strategy.units import format_bytes
from .planner import WholePlanner
from .sketches import Request
from .trials import Candidate, Trials


def nothing_fits(trials: Trials, planner: WholePlanner, least: Candidate | None) -> Error:
    """`least` is the leanest strategy that has been planned in full."""
    ranks_now, total = f"{trials.world_size:,} rank{'s' * (trials.world_size > 1)}", trials.batching.total
    if least is None:
        if total and not trials.refusal:
            return StrategyError(
                f"The global batch has {total:,} rows, which no strategy that agrees with {trials.auto!r} shares out "
                f"evenly among {ranks_now}. {' '.join(trials.notes) or 'Change the batch, or pin fewer fields.'}"
            )
        return trials.refusal or StrategyError(
            f"No strategy agrees with {trials.auto!r} for a model of {trials.sketcher.layer_count} layers on "
            f"{ranks_now}. Pin fewer fields."
        )
    # This form of it gains most from more ranks.
    strategy = trials.make(least.strategy, zero=3, shard_degree=None) or least.strategy

    def peak(ranks: int) -> float:
        if strategy.pipeline > 1 and not trials.sketcher.gap:
            with contextlib.suppress(StrategyError):
                return planner.plan(strategy, ranks, least.rows).prediction.peak_bound
            return math.inf
        requests = (Request(strategy, ranks, least.rows, chunks) for chunks in {False, strategy.recompute == "full"})
        return min((step.peak for step in map(trials.estimate, requests) if step), default=math.inf)

    if least.step.peak <= trials.limit:
        way_out = f"It offloads {format_bytes(int(least.step.on_host))}, more than a rank's share of the host's memory."
    elif ranks := _fewest_ranks(peak, trials.world_size, least.step.peak, trials.limit):
        way_out = f"It would fit on {ranks:,} ranks."
    else:
        unpin = ", or pin fewer fields" * bool(trials.auto.pinned - {"memory_limit", "compute_dtype"})
        less = "shorter rows" if total and least.rows == 1 else "a smaller batch"
        way_out = f"More ranks would not help: use {less}{unpin}."
    return StrategyError(
        f"No strategy fits in {format_bytes(trials.limit)} on {ranks_now}. The least memory reachable "
        f"is {format_bytes(int(least.step.peak))} ({int(least.step.peak):,} bytes), with "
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
