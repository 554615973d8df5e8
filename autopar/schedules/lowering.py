"""Writes out the communication that a compute-only schedule implies."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

from ..errors import ScheduleError
from .actions import Action, ActionKind, Cell, Schedule, check_counts
from .dependencies import dependencies, running_order
from .validation import check_form, validate

_Gaps = dict[int, list[Action]]  # what goes before the row's k-th computation; k = its length means after the last


def _unit_seconds(action: Action) -> float:
    return 2 if action.kind is ActionKind.BACKWARD else 1


def lower(
    schedule: Schedule,
    resident: int | None = None,
    *,
    seconds: Callable[[Action], float] = _unit_seconds,
    ahead: int = 1,
) -> Schedule:
    """Validate, then insert sends, receives, gathers, frees and reductions. A lowered schedule stays as written.

    Each stage is gathered `ahead` computations before its first use, and freed after its last; `resident` bounds how
    many a rank holds at once, at the price of gathering again. Overlapped cells are taken apart, so that one half's
    transfers run during the other's computation. `seconds` estimates each computation: it orders the transfers,
    and so bears on speed, never on correctness.
    """
    if resident is not None:
        check_counts(resident=resident)
    if schedule.lowered:
        validate(schedule)
        if resident is not None:
            _check_resident(schedule, resident)
        return schedule
    check_form(schedule)
    schedule = schedule.unpaired()
    transfers = _place_transfers(schedule, seconds)
    rows = []
    for rank in range(schedule.ranks):
        work = list(schedule.actions(rank))
        weights = _place_weights(work, resident or schedule.stages, schedule.trains, ahead)
        row: list[Cell] = []
        for k in range(len(work) + 1):
            # A peer may be waiting for a send, so transfers go first; at the start there is nothing to send.
            row += transfers[rank][k] + weights[k] if k else weights[k] + transfers[rank][k]
            row += work[k : k + 1]
        rows.append(tuple(row))
    return replace(schedule, rows=tuple(rows))


def _place_transfers(schedule: Schedule, seconds: Callable[[Action], float]) -> list[_Gaps]:
    """Send each result at once, and post its receive before whatever the receiver is computing at that moment.

    All ranks list transfers in one global order, that of their expected times. A transfer then waits only for
    what is earlier in that order, which rules out both a mismatch and a deadlock. Where links form a ring, that
    order holds across a rank's links too: CUDA may stop the host at a posted receive, as when it loads a kernel.
    """
    graph = dependencies(schedule)
    end: dict[Cell, float] = {}
    sends = []
    for cell in running_order(schedule, graph):
        (action,) = cell.actions
        end[cell] = max([end[need] for need in graph[cell]], default=0)
        if action.computes:
            end[cell] += seconds(action)
        else:
            sends.append(action)
    position = {cell: k for row in schedule.rows for k, cell in enumerate(row)}
    ends = [[end[cell] for cell in row] for row in schedule.rows]
    gaps: list[_Gaps] = [defaultdict(list) for _ in schedule.rows]
    last_send: dict[tuple[int, int], int] = {}
    links = {frozenset(pair) for pair in pairwise(schedule.placement) if pair[0] != pair[1]}
    for send in sorted(sends, key=end.__getitem__):  # stable, so ties stay in running order
        sender, receiver = schedule.placement[send.stage], schedule.peer(send)
        last_send[sender, receiver] = position[graph[send][0]] + 1
        gaps[sender][last_send[sender, receiver]].append(send)
        peers = range(schedule.ranks) if len(links) >= schedule.ranks else [sender]
        gap = max(bisect_left(ends[receiver], end[send]), *(last_send.get((receiver, peer), 0) for peer in peers))
        gaps[receiver][gap].append(send.other_end)
    return gaps


def _place_weights(work: list[Action], limit: int, trains: bool, ahead: int) -> _Gaps:
    uses: dict[int, deque[int]] = defaultdict(deque)
    for k, action in enumerate(work):
        uses[action.stage].append(k)
    gaps: _Gaps = defaultdict(list)
    held: set[int] = set()
    for k, (stage, _, _) in enumerate(work):
        soon = list(dict.fromkeys(action.stage for action in work[k : k + 1 + ahead]))
        for wanted in soon[:limit]:
            if wanted in held:
                continue
            if len(held) == limit:
                victim = max(held - {stage}, key=lambda other: uses[other][0])  # the one needed last
                held.remove(victim)
                gaps[k].append(Action(victim, ActionKind.RESHARD))
            held.add(wanted)
            gaps[k].append(Action(wanted, ActionKind.UNSHARD))
        uses[stage].popleft()
        if not uses[stage]:
            if trains:
                gaps[k + 1].append(Action(stage, ActionKind.REDUCE_GRAD))
            held.remove(stage)
            gaps[k + 1].append(Action(stage, ActionKind.RESHARD))
    return gaps


def _check_resident(schedule: Schedule, limit: int) -> None:
    for rank in range(schedule.ranks):
        peak = max(
            accumulate((a.kind is ActionKind.UNSHARD) - (a.kind is ActionKind.RESHARD) for a in schedule.actions(rank))
        )
        if peak > limit:
            raise ScheduleError(
                f"rank {rank} holds {peak} stages at once, more than resident={limit}, and a schedule with "
                "communication runs as written.\nRaise the bound, or give the schedule's compute-only form."
            )
