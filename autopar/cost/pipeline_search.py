"""The part of the search that looks at pipelines."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import TYPE_CHECKING, Any

from ..errors import Error, StrategyError
from ..strategy import Strategy
from ..strategy.options import CHOICES
from ..strategy.units import format_seconds
from .pipeline_guess import Guess, guess, shapes
from .step import predict

if TYPE_CHECKING:
    from .search import Search

__all__ = ["mention_pipeline", "try_pipelines"]

_PLANNED = 3
#: A guess this much slower than the best so far is not worth a plan.
_HOPELESS = 1.25


def try_pipelines(search: Search) -> None:
    """Plan the most promising pipelines in full. Their passes choose the cuts and the schedule."""
    planned, splits = 0, True
    for found, fields in itertools.islice(_ranked(search), 8 * _PLANNED):
        best = search.best()
        if planned == _PLANNED or (
            best and (found.seconds > _HOPELESS * best.seconds or found.peak > 2 * search.limit)
        ):
            break
        strategy = search.make(**fields, schedule="auto")
        if strategy is None or (not splits and fields["microbatches"] > fields["pipeline"]):
            continue
        try:
            plan = search.sketcher.pipelined(strategy, search.world_size)
        except StrategyError as error:
            search.refusal = search.refusal or error
            splits &= not search.sketcher.forbids_splitting(error)
        except Error as error:
            search.refusal = search.refusal or error
            search.notes.append(f"No pipeline can run this model. {error}")
            break
        else:
            search.record(plan.strategy, predict(plan))
            planned += 1


def mention_pipeline(search: Search) -> None:
    """Say so if a pipeline, which the user has not allowed, looks better than all else."""
    best = search.best()
    for found, fields in _ranked(search)[:1]:
        if found.peak <= search.limit and (best is None or found.seconds < 0.95 * best.seconds):
            search.notes.append(
                f"By an estimate, a pipeline of {fields['pipeline']} ranks would have won, with a step of "
                f"{format_seconds(found.seconds)}. pipeline='auto' lets the search consider it."
            )


def _ranked(search: Search) -> list[tuple[Guess, dict[str, Any]]]:
    """For each shape of pipeline, the least sharding and recomputation that fit. Those that fit come first."""
    fixed, ranked = search.auto.fixed(), []
    shared = {name: fixed[name] for name in ("compute_dtype", "reduce_dtype", "passes") if name in fixed}
    zeros = [fixed["zero"]] if "zero" in fixed else [1, 3]
    policies = [fixed["recompute"]] if "recompute" in fixed else CHOICES["recompute"]
    plain = Strategy(**shared)
    front = search.sketcher.front(plain, search.world_size)
    balance = functools.cache(search.sketcher.balance)

    @functools.cache
    def layers(policy: str) -> list[Any]:
        return [
            layer for name, layer in search.layers(Strategy(**shared, recompute=policy)).items() if name != "inputs"
        ]

    for shape in shapes(search.world_size, len(layers("none")), search.sketcher.rows, fixed):
        with contextlib.suppress(StrategyError):
            for policy, zero in itertools.product(policies, zeros):
                found = guess(shape, front, layers(policy), zero, search.hardware, lambda s, *r: balance(tuple(s), *r))
                if found.peak <= search.limit:
                    break
            ranked.append((found, shape._asdict() | {"zero": zero, "recompute": policy}))
    return sorted(ranked, key=lambda pair: (max(pair[0].peak, search.limit), pair[0].seconds))
