"""The strategy that the search chose, and why the others lost."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..strategy.options import Strategy, from_fields
from ..strategy.units import format_bytes, format_seconds
from . import Candidate, Outcome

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

    @staticmethod
    def of(outcome: Outcome) -> Choice:
        """Summarise a search's outcome. Each kind of layout is represented by its best try."""
        best, kinds = outcome.best, dict[Any, Candidate]()
        limit: Any = best.strategy.memory_limit
        for candidate in sorted(outcome.tried, key=lambda c: (max(c.peak, limit), c.seconds)):
            s = candidate.strategy
            kinds.setdefault(
                (s.zero, s.shard_degree, s.recompute, bool(s.recompute_layers), s.pipeline, s.microbatches), candidate
            )
        others = sorted((c for c in kinds.values() if c is not best), key=lambda candidate: candidate.seconds)
        fitting = [candidate for candidate in others if candidate.peak <= limit]
        shown = [c for c in others if c.peak > limit][: max(_SHOWN // 2, _SHOWN - len(fitting))]
        shown = sorted(shown + fitting[: _SHOWN - len(shown)], key=lambda candidate: candidate.seconds)
        runners_up = (RunnerUp(c.strategy, c.seconds, c.peak, _reason(c, best, limit)) for c in shown)
        return Choice(best.strategy, len(outcome.tried), tuple(runners_up), outcome.notes)

    def to_dict(self) -> dict[str, Any]:
        runners_up = [asdict(other) | {"strategy": other.strategy.to_dict()} for other in self.runners_up]
        return asdict(self) | {"strategy": self.strategy.to_dict(), "runners_up": runners_up}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Choice:
        others = (RunnerUp(**other | {"strategy": from_fields(other["strategy"])}) for other in data["runners_up"])
        return Choice(from_fields(data["strategy"]), data["simulated"], tuple(others), tuple(data["notes"]))

    def toml(self) -> str:
        """The chosen strategy as a TOML file. JSON's numbers, strings and lists are TOML's too."""
        fields = {"zero": self.strategy.zero} | self.strategy.to_dict()
        return "\n".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())

    def __str__(self) -> str:
        lines = [
            f"It is the fastest that fits, of {self.simulated} simulated." + " The runners-up:" * bool(self.runners_up)
        ]
        for other in self.runners_up:
            figures = f"{format_seconds(other.step_seconds):>10} {format_bytes(other.peak_bytes):>11}"
            lines += [f"{figures}  {self._brief(other.strategy)}", f"{'':24}{other.reason}"]
        return "\n".join([*lines, *self.notes])

    def _brief(self, strategy: Strategy) -> str:
        fields = {"zero": strategy.zero} | replace(strategy, memory_limit=None).to_dict()
        shared = ("compute_dtype", "reduce_dtype", "backend", "timeout", "passes", "opaque", "outputs")
        return " ".join(
            f"{name}=({len(value)})" if isinstance(value, list) else f"{name}={value}"
            for name, value in fields.items()
            if name not in shared
        )


def _reason(loser: Candidate, best: Candidate, limit: int) -> str:
    if loser.peak > limit:
        return f"{format_bytes(loser.peak - limit)} over the memory limit"
    if loser.seconds < 1.01 * best.seconds:
        return "within 1%, and no simpler"

    def parts(candidate: Candidate) -> dict[str, float]:
        idle = candidate.bubble * candidate.seconds
        work = candidate.seconds - idle - candidate.exposed
        return {"exposed communication": candidate.exposed, "bubble": idle, "computation": work}

    extra = {name: seconds - parts(best)[name] for name, seconds in parts(loser).items()}
    cause = max(extra, key=extra.__getitem__)
    return f"{loser.seconds / best.seconds - 1:.0%} slower: {format_seconds(extra[cause])} more {cause}"
