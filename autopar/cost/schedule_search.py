"""Builds a pipeline schedule for stages as they really are, unequal and short of memory."""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from ..errors import ScheduleError
from ..schedules import NAMES, Action, ActionKind, Schedule, generate
from .schedule import StageCost, peak_activations, time_schedule

__all__ = ["search", "steady_schedules"]

F, B, I, W = ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD, ActionKind.WEIGHT_GRAD  # noqa: E741


@dataclass(frozen=True)
class _Policy:
    """How a free rank chooses among the actions that are ready."""

    split: bool  # I and W instead of B
    forward_first: bool
    patient: bool = False  # start no W that would hold up an input known to be on its way
    owing: float = math.inf  # the most Ws that a rank puts off


_POLICIES = (
    *(_Policy(False, forward_first) for forward_first in (False, True)),
    *(_Policy(True, forward_first, patient) for forward_first, patient in product((False, True), repeat=2)),
)
#: How many Ws a rank may put off, where each holds more memory than its forward left.
_OWINGS = (4, 1, 0)
#: Schedules whose times differ by less than this share count as equally fast.
TIE = 0.02


def search(
    costs: Sequence[StageCost],
    activation_bytes: Sequence[int],
    memory_limit: float | Sequence[float] | None,
    ranks: int,
    microbatches: int,
    stages_per_rank: int,
    *,
    placement: Sequence[int] | None = None,
    deferred_bytes: Sequence[int] | None = None,
) -> Schedule:
    """The fastest schedule found whose activations fit `memory_limit` (one for all ranks, or one for each).

    Every named schedule competes, so the result is never slower under `time_schedule` than one that fits. Among
    those that tie, the one with least memory wins, which leaves room for a larger batch. With two stages a rank both
    the loop and the V are tried, unless `placement` gives each stage's rank. `deferred_bytes` are held from an I to its
    W. A built schedule is named "auto".
    """
    named = list(_named(ranks, microbatches, stages_per_rank))
    stages = ranks * stages_per_rank
    if memory_limit is None:
        memory_limit = math.inf
    limits = list(memory_limit) if isinstance(memory_limit, Sequence) else [memory_limit] * ranks
    if (len(costs), len(activation_bytes), len(limits)) != (stages, stages, ranks):
        raise ScheduleError(
            f"{stages} stages on {ranks} ranks need {stages} costs, {stages} activation sizes and {ranks} memory "
            f"limits, got {len(costs)}, {len(activation_bytes)} and {len(limits)}."
        )
    if placement is not None and (len(placement) != stages or set(placement) != set(range(ranks))):
        raise ScheduleError(f"the placement {tuple(placement)} must spread {stages} stages over all {ranks} ranks.")
    placements = list(dict.fromkeys(s.placement for s in named)) if placement is None else [tuple(placement)]

    deferred = deferred_bytes or activation_bytes

    def peaks(schedule: Schedule) -> tuple[float, ...]:
        return peak_activations(schedule, activation_bytes, deferred)

    def fits(schedule: Schedule) -> bool:
        return all(peak <= limit for peak, limit in zip(peaks(schedule), limits))

    candidates = [next(filter(fits, _owing_less(each)), each) for each in named if each.placement in placements]
    candidates += map(_in_one_piece, list(candidates))
    for homes in placements:
        for policy, sizes, room in _attempts(activation_bytes, deferred, limits, homes):
            caps = _in_flight_caps(costs, sizes, room, homes, microbatches)
            candidates.append(_list_schedule(costs, homes, caps, microbatches, policy))
    if seconds := {each: time_schedule(each, costs).makespan for each in filter(fits, dict.fromkeys(candidates))}:
        slowest = min([(1 + TIE) * min(seconds.values()), *(seconds[each] for each in named if each in seconds)])
        return _leanest(seconds, slowest, activation_bytes, deferred)
    least = min(map(peaks, candidates), key=lambda held: max(peak - limit for peak, limit in zip(held, limits)))
    rank = max(range(ranks), key=lambda rank: least[rank] - limits[rank])
    raise ScheduleError(
        f"no schedule fits: one microbatch's activations take {least[rank]:,.0f} bytes on rank {rank}, which has room "
        f"for {limits[rank]:,.0f}.\nRaise memory_limit or microbatches, or turn on recompute."
    )


def steady_schedules(
    costs: Sequence[StageCost], saved: Sequence[int], deferred: Sequence[int], placement: tuple[int, ...], count: int
) -> dict[Schedule, float]:
    """The named schedule that needs least memory among those that tie for the fastest, with its seconds.

    It may put off fewer Ws. What a W reads cannot all be recomputed, so the best with no W at all follows it.
    """
    ranks = max(placement) + 1
    named = [each for each in _named(ranks, count, len(placement) // ranks) if each.placement == placement]
    whole = {each: time_schedule(each, costs).makespan for each in map(_in_one_piece, named)}
    seconds = {variant: time_schedule(variant, costs).makespan for each in named for variant in _owing_less(each)}
    seconds |= whole
    found = [_leanest(group, (1 + TIE) * min(group.values()), saved, deferred) for group in (seconds, whole)]
    return {schedule: seconds[schedule] for schedule in found}


def _leanest(seconds: dict[Schedule, float], slowest: float, saved: Sequence[int], deferred: Sequence[int]) -> Schedule:
    """The schedule that needs least memory, among those that take no longer than `slowest`."""
    fast = (schedule for schedule in seconds if seconds[schedule] <= slowest)
    return min(fast, key=lambda schedule: (max(peak_activations(schedule, saved, deferred)), seconds[schedule]))


def _owing_less(schedule: Schedule) -> Iterator[Schedule]:
    """Yield a schedule, and then those in which its Ws come ever sooner."""
    yield schedule
    for most in _OWINGS:
        rows = tuple(tuple(_paying_early(schedule.actions(rank), most)) for rank in range(schedule.ranks))
        if rows != schedule.rows:
            yield (schedule := replace(schedule, rows=rows, name="auto"))


def _in_one_piece(schedule: Schedule) -> Schedule:
    """The schedule that runs a whole backward where this one runs an I."""
    rows = tuple(
        tuple(
            each._replace(kind=B) if each.kind is I else each for each in schedule.actions(rank) if each.kind is not W
        )
        for rank in range(schedule.ranks)
    )
    return schedule if rows == schedule.rows else replace(schedule, rows=rows, name="auto")


def _paying_early(actions: Iterator[Action], most: int) -> Iterator[Action]:
    """Yield a rank's actions, with the oldest W brought forward whenever more than `most` are owed."""
    owed: list[Action] = []
    for action in actions:
        if action.kind is not W:
            yield action
        elif action in owed:
            owed.remove(action)
            yield action
        if action.kind is I:
            owed.append(action._replace(kind=W))
            if len(owed) > most:
                yield owed.pop(0)


def _attempts(
    saved: Sequence[int], deferred: Sequence[int], limits: Sequence[float], placement: tuple[int, ...]
) -> Iterator[tuple[_Policy, Sequence[int], Sequence[float]]]:
    """Yield each policy to try, with the bytes to charge for a microbatch on each stage, and each rank's room for them.

    Either any microbatch may wait for its W, or only a few may, for which room is set aside.
    """
    growth = [0] * len(limits)
    for stage, rank in enumerate(placement):
        growth[rank] = max(growth[rank], deferred[stage] - saved[stage])
    for policy in _POLICIES:
        yield policy, list(map(max, saved, deferred)) if policy.split else saved, limits
        for most in _OWINGS if policy.split and any(growth) and min(limits) < math.inf else ():
            room = [limit - (most + 1) * more for limit, more in zip(limits, growth)]
            yield replace(policy, owing=most), saved, room


def _named(ranks: int, microbatches: int, stages_per_rank: int) -> Iterator[Schedule]:
    generate("forward-only", ranks, microbatches, stages_per_rank)  # raises where the counts suit no schedule
    for name in NAMES:
        with suppress(ScheduleError):
            schedule = generate(name, ranks, microbatches, stages_per_rank)
            if schedule.trains:
                yield schedule.unpaired()  # as lowering will run it, which is never slower


def _in_flight_caps(
    costs: Sequence[StageCost], sizes: Sequence[int], limits: Sequence[float], placement: tuple[int, ...], most: int
) -> list[int]:
    """Share each rank's memory among its stages, in proportion to how long a microbatch stays on each.

    Every stage keeps room for one. So the oldest microbatch can always advance, and list scheduling cannot stall.
    """
    stay, round_trip = [0.0] * len(costs), 0.0
    for stage in reversed(range(len(costs))):
        round_trip += costs[stage].forward + costs[stage].input_grad + 2 * costs[stage].link
        stay[stage] = round_trip + costs[stage].weight_grad
    caps = [1] * len(costs)
    for rank, limit in enumerate(limits):
        own = [stage for stage, home in enumerate(placement) if home == rank]
        room = limit - sum(sizes[stage] for stage in own)
        while growing := [stage for stage in own if caps[stage] < most and sizes[stage] <= room]:
            stage = max(growing, key=lambda stage: stay[stage] / caps[stage])
            caps[stage] += 1
            room -= sizes[stage]
    return caps


def _list_schedule(
    costs: Sequence[StageCost], placement: tuple[int, ...], caps: Sequence[int], microbatches: int, policy: _Policy
) -> Schedule:
    """Whenever a rank is free, start the best action that is ready. Stages take their microbatches in order."""
    stages, ranks = len(placement), max(placement) + 1
    back, frees = (I, W) if policy.split else (B, B)
    own = [[stage for stage in range(stages) if placement[stage] == rank] for rank in range(ranks)]
    done = {kind: [0] * stages for kind in (F, back, frees)}
    arrivals: dict[ActionKind, list[list[float]]] = {kind: [[] for _ in range(stages)] for kind in (F, back)}
    arrivals[F][0] = [0.0] * microbatches
    rows: list[list[Action]] = [[] for _ in range(ranks)]
    free_at = [0.0] * ranks

    def choose(rank: int, now: float) -> tuple[int, ActionKind] | None:
        soonest, kinds = math.inf, (F, back) if policy.forward_first else (back, F)
        must_pay = sum(done[back][stage] - done[frees][stage] for stage in own[rank]) > policy.owing
        for kind in () if must_pay else kinds:
            ready = []
            for stage in own[rank]:
                k = done[kind][stage]
                if k == len(arrivals[kind][stage]) or (kind is F and k - done[frees][stage] >= caps[stage]):
                    continue
                soonest = min(soonest, arrivals[kind][stage][k])
                if arrivals[kind][stage][k] <= now:
                    ready.append(stage)
            if ready:  # the one nearest the end of its way
                return (max(ready) if kind is F else min(ready)), kind
        if not (owing := [stage for stage in own[rank] if done[frees][stage] < done[back][stage]]):
            return None
        stage = max(owing, key=lambda stage: (done[F][stage] - done[W][stage]) / caps[stage])
        return None if policy.patient and soonest < now + costs[stage].weight_grad / 2 else (stage, W)

    wakeups = [(0.0, placement[0])]
    while wakeups:
        now, rank = heapq.heappop(wakeups)
        if now < free_at[rank] or (choice := choose(rank, now)) is None:
            continue
        stage, kind = choice
        rows[rank].append(Action(stage, kind, done[kind][stage]))
        done[kind][stage] += 1
        end = free_at[rank] = now + costs[stage].seconds(kind)
        heapq.heappush(wakeups, (end, rank))
        reader = stage + 1 if kind is F else stage - 1
        if reader == stages:
            arrivals[back][stage].append(end)
        elif kind is not W and reader >= 0:
            arrival = end + (costs[min(stage, reader)].link if placement[reader] != rank else 0)
            arrivals[kind][reader].append(arrival)
            heapq.heappush(wakeups, (arrival, placement[reader]))
    return Schedule(tuple(map(tuple, rows)), placement, microbatches, "auto")
