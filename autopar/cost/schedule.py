"""The time and the activation memory that a pipeline schedule takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ScheduleError
from ..schedules import Action, ActionKind, Schedule, dependencies
from .simulator import Task, Timeline, simulate

__all__ = ["StageCost", "Timing", "peak_activations", "time_schedule"]


@dataclass(frozen=True)
class StageCost:
    """Seconds for one microbatch on one stage. The defaults are the unit costs by which schedules are compared."""

    forward: float = 1
    input_grad: float = 1
    weight_grad: float = 1
    backward: float | None = None  # both gradients at once; by default their sum
    link: float = 0  # one transfer to or from the next stage, if that is on another rank

    def seconds(self, kind: ActionKind) -> float:
        if kind is ActionKind.BACKWARD:
            return self.input_grad + self.weight_grad if self.backward is None else self.backward
        return {
            ActionKind.FORWARD: self.forward,
            ActionKind.INPUT_GRAD: self.input_grad,
            ActionKind.WEIGHT_GRAD: self.weight_grad,
        }[kind]


@dataclass(frozen=True)
class Timing:
    """A simulated schedule. `timeline` is keyed by compute cell and by send; its resources are the ranks."""

    timeline: Timeline
    bubble: float  # the share of all ranks' time that is idle
    peak_activations: tuple[float, ...]  # by rank

    @property
    def makespan(self) -> float:
        return self.timeline.makespan


def time_schedule(
    schedule: Schedule, costs: Sequence[StageCost] | None = None, activation_bytes: Sequence[float] | None = None
) -> Timing:
    """Simulate a valid schedule. An overlapped cell is one block; gathers and reductions are free.

    A link only delays its result, unless the schedule is lowered: then a transfer also waits for its receive to be
    posted, and for the earlier transfers between the same two ranks.
    """
    costs = [StageCost()] * schedule.stages if costs is None else costs
    _check_length(schedule, "costs", costs)
    graph = dependencies(schedule)
    tasks = [
        Task(cell, rank, sum([costs[stage].seconds(kind) for stage, kind, _ in cell.actions]), graph.pop(cell))
        for rank, row in enumerate(schedule.rows)
        for cell in row
        if cell.computes
    ]
    for send, needs in graph.items():
        assert isinstance(send, Action)
        tasks.append(Task(send, None, costs[send.stage - (send.kind is ActionKind.SEND_B)].link, needs))
    timeline = simulate(tasks)
    total = schedule.ranks * timeline.makespan
    bubble = max(0.0, 1 - sum(timeline.busy.values()) / total) if total else 0.0
    return Timing(timeline, bubble, peak_activations(schedule, activation_bytes))


def peak_activations(
    schedule: Schedule, activation_bytes: Sequence[float] | None = None, deferred_bytes: Sequence[float] | None = None
) -> tuple[float, ...]:
    """The most activations that each rank holds at once: bytes, given each stage's for one microbatch, or else a count.

    A forward's activations live until its B or its W. From its I on they are `deferred_bytes`, if those are given.
    """
    saved = [1] * schedule.stages if activation_bytes is None else activation_bytes
    _check_length(schedule, "activation_bytes", saved)
    deferred = saved if deferred_bytes is None else deferred_bytes
    peaks = []
    for rank in range(schedule.ranks):
        held = peak = 0 * saved[0]
        for stage, kind, _ in schedule.actions(rank):
            if kind is ActionKind.FORWARD:
                peak = max(peak, held + saved[stage])
                held += saved[stage] if schedule.trains else 0
            elif kind is ActionKind.BACKWARD:
                held -= saved[stage]
            elif kind is ActionKind.INPUT_GRAD:
                held += deferred[stage] - saved[stage]
                peak = max(peak, held)
            elif kind is ActionKind.WEIGHT_GRAD:
                held -= deferred[stage]
        peaks.append(peak)
    return tuple(peaks)


def _check_length(schedule: Schedule, name: str, values: Sequence[object]) -> None:
    if len(values) != schedule.stages:
        raise ScheduleError(f"{name} has {len(values)} entries, but the schedule has {schedule.stages} stages.")
