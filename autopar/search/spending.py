"""The search's third stage: spare memory goes to recomputing less, or to keeping gathered weights."""

from __future__ import annotations

import contextlib

from ..cost.layers import LayerCost
from ..cost.step import predict_with
from ..driver.budget import spend
from ..errors import StrategyError
from ..strategy import Strategy
from ..strategy.options import recomputes_layers
from .trials import WORTHWHILE, Candidate, Trials


def promise(trials: Trials, candidate: Candidate) -> float:
    """A guess at the step's time once the memory that is left has been spent."""
    room = trials.limit - candidate.peak
    gain = _gain(_savings(trials, candidate.strategy), room)
    if candidate.strategy.zero == 3:
        weights = sum(parameter.nbytes for parameter in trials.front(candidate.strategy).parameters.values())
        gain = max(gain, candidate.exposed / 3 * min(1, room / weights))
    return candidate.seconds - gain


def spend_memory(trials: Trials, candidate: Candidate) -> None:
    _recompute_less(trials, candidate)
    strategy, best = candidate.strategy, trials.best() or candidate
    if strategy.zero == 3 and candidate.seconds - candidate.exposed < best.seconds:
        trials.record(strategy, spend(trials.front(strategy), trials.predict)[1])


def _savings(trials: Trials, strategy: Strategy) -> dict[str, LayerCost]:
    """For each layer, the time that this recomputation adds and the bytes that it saves."""
    if not recomputes_layers(strategy) or "recompute_layers" in trials.auto.pinned or "recompute" in trials.auto.pinned:
        return {}
    kept, dropped = trials.layers("none"), trials.layers(strategy.recompute)
    return {
        name: LayerCost(max(0, dropped[name].seconds - layer.seconds), layer.saved - dropped[name].saved)
        for name, layer in kept.items()
        if name in dropped and layer.saved > dropped[name].saved and name != "inputs"
    }


def _gain(savings: dict[str, LayerCost], room: float) -> float:
    """The seconds that this much memory buys back, if layers could be kept in part."""
    gain = 0.0
    for saving in sorted(savings.values(), key=lambda saving: -saving.seconds / saving.saved):
        gain += saving.seconds * max(0, min(1, room / saving.saved))
        room -= saving.saved
    return gain


def _recompute_less(trials: Trials, candidate: Candidate) -> None:
    """Try the candidate with recomputation chosen op by op, if that may pay."""
    savings = _savings(trials, candidate.strategy)
    # One layer may be kept for nothing: backward would hold its activations anyway, once it had recomputed them.
    room = trials.limit - candidate.peak + max((saving.saved for saving in savings.values()), default=0)
    if _gain(savings, room) >= WORTHWHILE * candidate.seconds:
        with contextlib.suppress(StrategyError):
            if strategy := trials.make(candidate.strategy, recompute="auto"):
                plan = trials.planner.fitted(strategy, trials.world_size)
                trials.record(strategy, predict_with(plan, trials.costs, trials.optimizer))
