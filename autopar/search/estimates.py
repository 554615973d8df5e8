"""A strategy's time and memory, from the simulations of its sketches."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..cost.memory import assumed_optimizer, gradient_bytes, resting
from ..cost.reserve import GAP_SHARE
from ..cost.step import Prediction, predict_with
from ..driver.budget import sparing
from .abridging import Gap
from .sketches import Request, Sketcher


class Estimate(NamedTuple):
    """One step, on the busiest rank."""

    seconds: float
    peak: float  # bytes, however slow the links are
    exposed: float = 0  # seconds of communication that computation does not hide
    idle: float = 0  # seconds of a pipeline's bubble
    on_host: float = 0  # bytes

    @staticmethod
    def of(found: Prediction) -> Estimate:
        seconds = found.step_seconds
        return Estimate(seconds, found.peak_bound, found.exposed_seconds, found.bubble * seconds, found.host_bytes)

    def towards(self, faster: Estimate, limit: float) -> Estimate:
        """Return the figures if as many layers run as in `faster` as the memory has room for."""
        if faster.peak <= limit:
            return faster
        share = (limit - self.peak) / (faster.peak - self.peak)
        return Estimate(*(own + share * (other - own) for own, other in zip(self, faster)))._replace(peak=limit)


def estimate(sketcher: Sketcher, request: Request) -> Estimate:
    """Simulate a strategy that has no pipeline."""
    fronts = sketcher.fronts(request)
    if request.keeps_weights:
        fronts = [replace(front, order=sparing(front)) for front in fronts]
    costs = sketcher.costs(fronts[0], request.rows)
    found = [predict_with(sketcher.finished(front), costs) for front in fronts]
    if not sketcher.gap:
        return Estimate.of(found[0])
    whole = Estimate(*(max(0, sketcher.of_whole(list(each))) for each in zip(*map(Estimate.of, found))))
    return whole._replace(peak=_whole_peak(sketcher.gap, *found))


def _whole_peak(gap: Gap, deep: Prediction, shallow: Prediction) -> float:
    """Carry the memory on to the whole model, whose peak may lie elsewhere than that of a few layers.

    Until backward reaches the gap, each layer adds what it adds at the end of forward, and from then on what it adds
    at the update. At those two places no queue of transfers is building up.
    """
    places = list(deep.layers)
    turn, reached = [place for place in places if not place[1]][-1], (gap.unit[-1], True)
    middle = places.index(reached if reached in places else places[-1])  # frozen layers may have no backward
    peaks = []
    for gauge, stretch in ((turn, places[: middle + 1]), (places[-1], places[middle:])):
        growth = gap.times * (deep.layers[gauge].most - shallow.layers[gauge].most)
        peaks.append(max(deep.layers[place].most for place in stretch) + growth)
    highest = [max(passage.most for passage in each.layers.values()) for each in (deep, shallow)]
    # Held outputs and accumulated gradients
    beside = gap.extrapolate(
        *(each.peak_bound - sum(each.reserve) - most for each, most in zip((deep, shallow), highest))
    )
    moving = max(peaks) - highest[0] - gap.times * (deep.resting_bytes - shallow.resting_bytes)
    return max(peaks) + beside + sum(deep.reserve) + GAP_SHARE * max(0, moving) * any(deep.reserve)


def lasting_bytes(sketcher: Sketcher, request: Request, reduced: bool = True) -> tuple[float, float]:
    """The bytes of a rank's state, and of its gradients. No knob saves them, and they need no finished plan."""
    plans = sketcher.placed(request)
    states = [float(sum(resting(plan, plan.parameters.values(), assumed_optimizer(plan)))) for plan in plans]
    gradients = [float(gradient_bytes(plan, plan.parameters.values(), reduced)) for plan in plans]
    return sketcher.of_whole(states), sketcher.of_whole(gradients)
