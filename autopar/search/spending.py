"""The search's third stage: spare memory goes to recomputing fewer layers, or to keeping gathered weights."""

from __future__ import annotations

from ..cost.recomputation import LayerCost, cheapest_layers
from ..driver.budget import spend
from ..strategy import Strategy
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
    for strategy in filter(None, (_recompute_less(trials, candidate), candidate.strategy)):
        best = trials.best() or candidate
        hopeful = strategy is not candidate.strategy or candidate.seconds - candidate.exposed < best.seconds
        if strategy.zero == 3 and hopeful:
            trials.record(strategy, spend(trials.front(strategy), trials.predict)[1])


def _savings(trials: Trials, strategy: Strategy) -> dict[str, LayerCost]:
    """For each layer, the time that this recomputation adds and the bytes that it saves."""
    if strategy.recompute == "none" or "recompute_layers" in trials.auto.pinned or "recompute" in trials.auto.pinned:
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


def _recompute_less(trials: Trials, candidate: Candidate) -> Strategy | None:
    savings = _savings(trials, candidate.strategy)
    # One layer may be kept for nothing: backward would hold its activations anyway, once it had recomputed them.
    room = trials.limit - candidate.peak + max((saving.saved for saving in savings.values()), default=0)
    if _gain(savings, room) < WORTHWHILE * candidate.seconds:
        return None
    without = trials.cost(trials.make(candidate.strategy, recompute="none"))
    if without is None or trials.fits(without):
        return without.strategy if without else None
    needed = without.peak - trials.limit
    for _ in range(3):
        try:
            layers = cheapest_layers(savings, needed)
        except ImportError:
            trials.notes.append("Recomputing only some layers needs scipy, from autopar's `auto` extra.")
            return None
        if len(layers) == len(savings):
            return None
        trial = trials.cost(trials.make(candidate.strategy, recompute_layers=layers))
        if trial is None or trials.fits(trial):
            return trial.strategy if trial else None
        needed = sum(savings[name].saved for name in layers) + trial.peak - trials.limit
    return None
