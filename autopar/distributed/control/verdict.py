"""Turn the ranks' reports into one message: who is at fault, what each was doing, and the way out."""

import itertools
import json
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

_MOST_LINES = 12
_NOTHING = object()


class Cause(StrEnum):
    """Why a report was made."""

    WITNESS = "witness"  # in answer to another's alarm
    LEFT = "left"  # no fault, unless another rank makes more calls
    FAILED = "failed"
    MISMATCH = "mismatch"
    UNEVEN = "uneven"
    TIMEOUT = "timeout"
    TRANSPORT = "transport"
    DIED = "died"  # these three are said of a rank, not by it
    ABSENT = "absent"
    SILENT = "silent"


@dataclass(frozen=True)
class RankStatus:
    """A rank's state. `doing` and `facts` belong to call number `calls`: its first unfinished one, or its last."""

    cause: Cause
    calls: int = 0
    doing: str = ""
    waiting: str = ""
    detail: str = ""
    facts: str = ""

    def __str__(self) -> str:
        call = f"call {self.calls} ({self.doing})" if self.calls > 0 else "the start"
        match self.cause:
            case Cause.DIED:
                return "died"
            case Cause.ABSENT:
                return "out of reach" if self.detail else "never arrived"
            case Cause.SILENT:
                return "did not answer"
            case Cause.LEFT:
                return f"finished after {call}"
            case Cause.FAILED:
                return f"raised at or after {call}"
        if self.waiting:
            return f"waiting in {self.waiting}, at {call}"
        state = f"last began {call}" if self.calls > 0 else "made no call yet"
        return state + (f", now at {self.detail}" if self.cause is Cause.WITNESS and self.detail else "")


States = dict[int, RankStatus]


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0, 1, 4-9"."""
    ordered, spans = sorted(ranks), []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        spans += run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)


def verdict(reports: dict[RankStatus, int], size: int) -> str:
    """Describe a fault, given each report with the bit mask of the ranks that it is about."""
    states = dict.fromkeys(range(size), RankStatus(Cause.SILENT))
    # What a rank said itself outranks its neighbours' guess, and an alarm outranks its farewell.
    weight = {Cause.DIED: 0, Cause.ABSENT: 0, Cause.WITNESS: 1, Cause.LEFT: 2}
    for report in sorted(reports, key=lambda report: (bool(report.facts), weight.get(report.cause, 3))):
        states.update((rank, report) for rank, bit in enumerate(f"{reports[report]:b}"[::-1]) if bit == "1")
    lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in _grouped(states).items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    # A rank that one neighbour cannot reach may speak through another, and its own report then hides that.
    missed = min((report.detail for report in reports if report.cause is Cause.ABSENT and report.detail), default="")
    return "\n".join([missed or _headline(states), "What each rank was doing:", *lines])


def _grouped(states: States) -> dict[str, list[int]]:
    by_report: dict[RankStatus, list[int]] = {}
    for rank, report in states.items():
        by_report.setdefault(report, []).append(rank)
    by_text: dict[str, list[int]] = {}
    for report, ranks in by_report.items():
        by_text.setdefault(str(report), []).extend(ranks)
    return by_text


def _headline(states: States) -> str:
    having: dict[Cause, list[int]] = {cause: [] for cause in Cause}
    for rank, report in states.items():
        having[report.cause].append(rank)
    if ranks := having[Cause.DIED]:
        return f"{name_ranks(ranks)} died without a word (killed, out of memory or crashed). See its log."
    if ranks := having[Cause.ABSENT]:
        return f"{name_ranks(ranks)} never arrived, or cannot be reached. Every rank must compile, save and load."
    if ranks := having[Cause.FAILED]:
        trace = textwrap.indent(states[ranks[0]].detail.rstrip(), "  | ")
        return f"{name_ranks(ranks)} raised an error. On rank {ranks[0]}:\n{trace}"
    if ranks := having[Cause.MISMATCH]:
        return _mismatch(states, states[ranks[0]].calls)
    furthest = max(report.calls for report in states.values())
    if ranks := [rank for rank in having[Cause.LEFT] if states[rank].calls < furthest]:
        return (
            f"uneven steps: {name_ranks(ranks)} finished after {states[ranks[0]].calls} calls, while others began call "
            f"{furthest}. Give every rank the same number of batches, and evaluate and save on all of them."
        )
    witness = states[(having[Cause.TIMEOUT] + having[Cause.TRANSPORT] + list(states))[0]]
    event = f"{witness.waiting} {witness.detail}"
    if ranks := having[Cause.SILENT]:
        return f"{name_ranks(ranks)} fell silent (stopped, frozen or cut off): {event}"
    stuck = (Cause.TIMEOUT, Cause.TRANSPORT)
    missing = [
        rank
        for rank, report in states.items()
        if report.calls < witness.calls or not (report.waiting or report.cause in stuck)
    ]
    if missing:
        return (
            f"missing {name_ranks(missing)}: {event}\nEvery rank must make this call. For work on one rank alone, use "
            "autopar.unsharded(model); if a rank is only slow, raise the strategy's timeout."
        )
    return f"every rank is alive and waiting, yet {event}\nCheck the network, or raise the strategy's timeout."


def _mismatch(states: States, number: int) -> str:
    sides: dict[tuple[str, str], list[int]] = {}
    for rank, report in states.items():
        if report.calls == number and report.facts:
            sides.setdefault((report.doing, report.facts), []).append(rank)
    ordered = sorted(sides, key=lambda side: -len(sides[side]))
    if len(ordered) == 1:
        return f"ranks disagree at call {number} ({ordered[0][0]}). Every rank must make the same calls."
    usual, odd = ordered[:2]
    others = name_ranks(rank for side in ordered[1:] for rank in sides[side])
    start = f"{others} disagreed with {name_ranks(sides[usual])} at call {number}"
    here, there = name_ranks(sides[odd]), name_ranks(sides[usual])
    if usual[0] != odd[0]:
        return (
            f"{start}: {odd[0]} on {here}, but {usual[0]} on {there}. Every rank must make the same calls in the "
            "same order; uneven steps (a different number of batches) are the usual cause."
        )
    path, mine, theirs = _difference("", json.loads(odd[1]), json.loads(usual[1]))
    return f"{start} ({usual[0]}): {path} is {mine} on {here}, but {theirs} on {there}. It must be the same on all."


def _difference(path: str, left: Any, right: Any) -> tuple[str, str, str]:
    """Return the first place at which two JSON values differ, and what each has there."""
    entries: list[tuple[str, Any, Any]] = []
    if isinstance(left, dict) and isinstance(right, dict):
        for key in left | right:
            entries.append((f"{path}[{key!r}]" if path else key, left.get(key, _NOTHING), right.get(key, _NOTHING)))
    elif isinstance(left, list) and isinstance(right, list) and max(len(repr(left)), len(repr(right))) > 60:
        pairs = itertools.zip_longest(left, right, fillvalue=_NOTHING)
        entries = [(f"{path}[{index}]", *pair) for index, pair in enumerate(pairs)]
    for entry in entries:
        if repr(entry[1]) != repr(entry[2]):  # 1, 1.0 and True have different digests
            return _difference(*entry)
    mine, theirs = ("absent" if value is _NOTHING else repr(value)[:300] for value in (left, right))
    return path, mine, theirs
