"""Tells the user what would have won if it had been allowed, and what the winner rules out."""

from __future__ import annotations

from ..strategy.options import sharers_of
from .teams import Teams
from .trials import Candidate, Trials

#: A smaller gain is no reason to change a script.
_NOTEWORTHY = 0.05


def mention_what_is_ruled_out(trials: Trials, teams: Teams, best: Candidate | None) -> None:
    """Search on as if both were allowed, unless their fields are pinned. Call it last."""
    auto, before = trials.auto, (trials.pipelines, trials.sharing)
    trials.pipelines |= not (auto.any_pipeline or "pipeline" in auto.pinned)
    trials.sharing |= not (auto.shared_batch or "shared_batch" in auto.pinned)
    if (trials.pipelines, trials.sharing) == before:
        return
    best = best if best and best.fits else None
    if best and not teams.leaves_room(best, _NOTEWORTHY):
        return
    teams.explore()
    winner = trials.best()
    if not (winner and winner.fits) or (best and winner.pace > (1 - _NOTEWORTHY) * best.pace):
        return
    strategy, ways = winner.strategy, {}
    if strategy.pipeline > 1 and not before[0] and auto.pipeline == 1:
        ways["pipeline='auto'"] = f"a pipeline of {strategy.pipeline} ranks"
    if strategy.shared_batch and not auto.shared_batch:
        degrees = ", ".join(f"{name}={size}" for name in ("tensor", "context") if (size := getattr(strategy, name)) > 1)
        ways["shared_batch='auto'"] = f"a batch that {sharers_of(strategy)} ranks share ({degrees})"
    if ways:
        result = f"won, at {best.pace / winner.pace:.2f}x the speed" if best else "fitted"
        trials.notes.append(
            f"By an estimate, {' with '.join(ways.values())} would have {result}. "
            f"With {' and '.join(ways)}, the search considers it."
        )


def mention_the_limits(trials: Trials, best: Candidate) -> None:
    """Say how to keep layers whole, if the search has split them unasked."""
    split = [name for name in ("tensor", "expert") if getattr(best.strategy, name) > getattr(trials.auto, name)]
    if split and not best.strategy.shared_batch:
        trials.notes.append(
            "Layers are split, so parameters take no hooks, and model.join() and second derivatives are refused. "
            f"If the script needs those, pin {' and '.join(f'{name}=1' for name in split)}."
        )
