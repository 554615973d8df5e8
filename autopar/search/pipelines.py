"""The search's last stage: pipelines."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

from ..cost.step import predict
from ..errors import Error, StrategyError
from ..passes.graph.split import CannotSplit
from ..passes.stages.balance import balance
from ..strategy.options import Strategy
from ..strategy.units import format_seconds
from .pipeline_guess import Guess, Shape, guess, shapes
from .trials import POLICIES, Trials

_PLANNED = 3
#: A guess this much slower than the best so far is not worth a plan.
_HOPELESS = 1.25


class _Prospect(NamedTuple):
    shape: Shape
    guess: Guess
    #: The sharding and recomputation that were guessed at, then those that need less memory.
    ladder: list[dict[str, Any]]


def try_pipelines(trials: Trials) -> None:
    """Plan the most promising pipelines in full. Their passes choose the cuts and the schedule."""
    planned, splits = 0, True
    for shape, found, ladder in _ranked(trials):
        best = trials.best()
        hopeless = best and (found.seconds > _HOPELESS * best.seconds or found.peak > 2 * trials.limit)
        if hopeless or planned == _PLANNED or (shape.microbatches > shape.pipeline and not splits):
            continue
        try:
            planned += _descend(trials, shape, ladder)
        except StrategyError as error:
            trials.refusal = trials.refusal or error
            splits &= not isinstance(error, CannotSplit)
        except Error as error:
            trials.refusal = trials.refusal or error
            trials.notes.append(f"No pipeline can run this model. {error}")
            break


def _descend(trials: Trials, shape: Shape, ladder: list[dict[str, Any]]) -> bool:
    """Plan a pipeline at each rung of `ladder` until one fits, or is slower than the best so far.

    A plan may need more memory than was guessed. Returns whether any was made.
    """
    strategies = list(filter(None, (trials.make(**shape._asdict(), **rung, schedule="auto") for rung in ladder)))
    for strategy in strategies:
        plan = trials.planner.pipelined(strategy, trials.world_size)
        candidate, best = trials.record(plan.strategy, predict(plan)), trials.best()
        if trials.fits(candidate) or (best and best.seconds < candidate.seconds):
            break
    return bool(strategies)


def mention_pipeline(trials: Trials) -> None:
    """Say so if a pipeline, which the user has not allowed, looks better than all else."""
    best = trials.best()
    for shape, found, _ in _ranked(trials)[:1]:
        if found.peak <= trials.limit and (best is None or found.seconds < 0.95 * best.seconds):
            trials.notes.append(
                f"By an estimate, a pipeline of {shape.pipeline} ranks would have {'won' if best else 'fitted'}, with "
                f"a step of {format_seconds(found.seconds)}. pipeline='auto' lets the search consider it."
            )


def _ranked(trials: Trials) -> list[_Prospect]:
    """For each shape of pipeline, the least sharding and recomputation that fit. Those that fit come first."""
    fixed, ranked = trials.auto.fixed(), []
    policies = [fixed["recompute"]] if "recompute" in fixed else POLICIES
    balanced = functools.cache(balance)

    def estimate(shape: Shape, recompute: str, zero: int) -> Guess:
        layers = [layer for name, layer in trials.layers(recompute).items() if name != "inputs"]
        placed = trials.placed(Strategy(zero=zero, pipeline=shape.pipeline))
        return guess(shape, placed, layers, trials.hardware, lambda s, *rest: balanced(tuple(s), *rest))

    for shape in shapes(trials.world_size, len(trials.layers("none").keys() - {"inputs"}), trials.planner.rows, fixed):
        zeros = [fixed["zero"]] if "zero" in fixed else [1] if shape.pipeline == trials.world_size else [1, 3]
        ladder = [{"recompute": policy, "zero": zero} for policy, zero in itertools.product(policies, zeros)]
        with contextlib.suppress(StrategyError):
            while (found := estimate(shape, **ladder[0])).peak > trials.limit and len(ladder) > 1:
                del ladder[0]
            ranked.append(_Prospect(shape, found, ladder))
    return sorted(ranked, key=lambda prospect: (max(prospect.guess.peak, trials.limit), prospect.guess.seconds))
