"""Looks for the fastest strategy that fits in memory.

Every figure comes from the simulator, on a plan that the real passes made. That takes a second for a large model, so
the search goes in stages: the layout of the state, then one knob at a time, then the use of the memory that is left.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..cost.regions import RegionCosts
from ..strategy.options import AutoStrategy
from .knobs import tune
from .layouts import promising_layouts, try_leanest
from .pipelines import mention_pipeline, try_pipelines
from .planner import CandidatePlanner
from .shortfall import nothing_fits
from .spending import spend_memory
from .trials import Candidate, Trials

__all__ = ["Candidate", "Outcome", "search"]


@dataclass(frozen=True)
class Outcome:
    """A search's result: the best candidate, all that were simulated, and notes for the user."""

    best: Candidate
    tried: tuple[Candidate, ...]
    notes: tuple[str, ...] = ()


def search(auto: AutoStrategy, world_size: int, planner: CandidatePlanner, costs: RegionCosts) -> Outcome:
    trials = Trials(auto, world_size, planner, costs)
    if auto.pipeline == 1:
        for finalist in promising_layouts(trials):
            spend_memory(trials, tune(trials, finalist))
        if trials.best() is None:
            try_leanest(trials)
    if auto.any_pipeline or auto.pipeline > 1:
        try_pipelines(trials)
    elif "pipeline" not in auto.pinned:
        mention_pipeline(trials)
    if (best := trials.best()) is None:
        raise nothing_fits(trials)
    return Outcome(best, tuple(trials.tried.values()), tuple(dict.fromkeys(trials.notes)))
