"""The strategy that the search chose, and why the others lost."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..strategy.options import Strategy, from_fields
from ..strategy.units import format_bytes, format_seconds
from . import Candidate, Outcome
from .sketches import team_of

__all__ = ["Choice", "RunnerUp"]

_SHOWN = 8


@dataclass(frozen=True)
class RunnerUp:
    """A strategy that lost, with its figures and the reason."""

    strategy: Strategy
    step_seconds: float
    peak_bytes: int
    reason: str


@dataclass(frozen=True)
class Choice:
    """The chosen strategy and the runners-up, in a form that can be printed and sent to other ranks."""

    strategy: Strategy
    simulated: int  # how many strategies were simulated
    runners_up: tuple[RunnerUp, ...]
    notes: tuple[str, ...]
    rows: int | None = None  # in each call, if the search has shared out a global batch

    @staticmethod
    def of(outcome: Outcome, chose_rows: bool) -> Choice:
        """Summarise a search's outcome. Each kind of layout is represented by its best try."""
        best, kinds = outcome.best, dict[Any, Candidate]()
        for candidate in [best, *sorted(outcome.others, key=lambda each: (each.excess, each.pace))]:
            s = candidate.strategy
            kinds.setdefault((team_of(s), s.zero, s.pipeline, s.offload, candidate.fits), candidate)
        others = sorted((each for each in kinds.values() if each is not best), key=lambda each: each.pace)
        fitting = [each for each in others if each.fits]
        shown = [each for each in others if not each.fits][: max(_SHOWN // 4, _SHOWN - len(fitting))]
        shown = sorted(shown + fitting[: _SHOWN - len(shown)], key=lambda each: each.pace)
        runners_up = tuple(RunnerUp(c.strategy, c.step.seconds, int(c.step.peak), _reason(c, best)) for c in shown)
        return Choice(
            best.strategy, 1 + len(outcome.others), runners_up, outcome.notes, best.rows if chose_rows else None
        )

    def to_dict(self) -> dict[str, Any]:
        runners_up = [asdict(other) | {"strategy": other.strategy.to_dict()} for other in self.runners_up]
        return asdict(self) | {"strategy": self.strategy.to_dict(), "runners_up": runners_up}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Choice:
        others = (RunnerUp(**other | {"strategy": from_fields(other["strategy"])}) for other in data["runners_up"])
        return Choice(
            from_fields(data["strategy"]), data["simulated"], tuple(others), tuple(data["notes"]), data["rows"]
        )

    def toml(self) -> str:
        """The chosen strategy as a TOML file. JSON's numbers, strings and lists are TOML's too."""
        fields = {"zero": self.strategy.zero} | self.strategy.to_dict()
        return "\n".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())

    def __str__(self) -> str:
        strategy, lines = self.strategy, []
        if self.rows:
            calls = strategy.assumed_accumulation
            lines.append(
                f"Feed each rank {_counted(self.rows, 'row')} in a call, with {_counted(calls, 'call')} in a step."
            )
        lines.append(
            f"It is the fastest that fits, of {self.simulated} simulated." + " The runners-up:" * bool(self.runners_up)
        )
        for other in self.runners_up:
            figures = f"{format_seconds(other.step_seconds):>10} {format_bytes(other.peak_bytes):>11}"
            lines += [f"{figures}  {self._brief(other.strategy)}", f"{'':24}{other.reason}"]
        return "\n".join([*lines, *self.notes])

    def _brief(self, strategy: Strategy) -> str:
        fields: dict[str, Any] = {"zero": strategy.zero} | replace(strategy, memory_limit=None).to_dict()
        shared = (
            "compute_dtype",
            "reduce_dtype",
            "backend",
            "timeout",
            "passes",
            "opaque",
            "outputs",
            "assumed_optimizer",
        )
        return " ".join(
            f"{name}=({len(value)})" if name in ("cuts", "recompute_layers") else f"{name}={value}"
            for name, value in fields.items()
            if name not in shared
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}"


def _reason(loser: Candidate, best: Candidate) -> str:
    if not loser.fits:
        return f"{format_bytes(int(loser.excess))} over the memory limit"
    if loser.pace < 0.99 * best.pace:
        return "faster by an estimate, but too little to plan it in full"
    if loser.pace < 1.01 * best.pace:
        return "within 1%, and no simpler"

    def parts(candidate: Candidate) -> dict[str, float]:
        """The parts of a step that has as many rows as the best's."""
        step = candidate.step
        scale = candidate.pace / best.pace * best.step.seconds / step.seconds
        times = {"exposed communication": step.exposed, "bubble": step.idle}
        times["computation"] = step.seconds - step.idle - step.exposed
        return {name: scale * seconds for name, seconds in times.items()}

    extra = {name: seconds - parts(best)[name] for name, seconds in parts(loser).items()}
    cause = max(extra, key=extra.__getitem__)
    return f"{loser.pace / best.pace - 1:.0%} slower: {format_seconds(extra[cause])} more {cause}"
