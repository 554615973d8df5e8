"""Tells the user what would have won if it had been allowed, and what the winner rules out."""

from __future__ import annotations

from ..strategy.options import GROUPS, sharers_of
from .teams import Teams
from .trials import Candidate, Trials

#: A smaller gain is no reason to change a script.
_NOTEWORTHY = 0.05


def mention_what_is_ruled_out(trials: Trials, teams: Teams, best: Candidate | None) -> None:
    """Search on as if everything were allowed, unless its field is pinned. Call it last."""
    auto, pipelines, sharing, groups = trials.auto, trials.pipelines, trials.sharing, trials.groups
    trials.pipelines |= not (auto.any_pipeline or "pipeline" in auto.pinned)
    trials.sharing |= not (auto.shared_batch or "shared_batch" in auto.pinned)
    trials.groups = set(GROUPS)
    if (trials.pipelines, trials.sharing, trials.groups) == (pipelines, sharing, groups):
        return
    best = best if best and best.fits else None
    if best and not teams.leaves_room(best, _NOTEWORTHY):
        return
    teams.explore()
    winner = trials.best()
    if not (winner and winner.fits) or (best and winner.pace > (1 - _NOTEWORTHY) * best.pace):
        return
    strategy, ways = winner.strategy, {}
    if strategy.pipeline > 1 and not pipelines and auto.pipeline == 1:
        ways["pipeline='auto'"] = f"a pipeline of {strategy.pipeline} ranks"
    if strategy.shared_batch and not auto.shared_batch:
        degrees = ", ".join(f"{name}={size}" for name in ("tensor", "context") if (size := getattr(strategy, name)) > 1)
        ways["shared_batch='auto'"] = f"a batch that {sharers_of(strategy)} ranks share ({degrees})"
    else:
        for name in GROUPS:
            if name not in groups and getattr(strategy, name) > 1:
                ways[f"{name}='auto'"] = f"{name}={getattr(strategy, name)}"
    if ways:
        result = f"won, at {best.pace / winner.pace:.2f}x the speed" if best else "fitted"
        trials.notes.append(
            f"By an estimate, {' with '.join(ways.values())} would have {result}. "
            f"With {' and '.join(ways)}, the search considers it."
        )


def mention_the_limits(trials: Trials, best: Candidate) -> None:
    """Say what a group asks of the script, if the search has formed one unasked."""
    auto, chosen = trials.auto, best.strategy
    split = [name for name in GROUPS if getattr(chosen, name) > 1 and name not in auto.pinned | auto.any_degree]
    if split and not chosen.shared_batch:
        trials.notes.append(
            "Layers are split, so every call needs all ranks, and generate needs autopar.unsharded. Parameters take no "
            f"hooks. To keep layers whole, pin {' and '.join(f'{name}=1' for name in split)}."
        )
