"""The graph of what waits for what in a schedule. Validation, lowering and timing all read it."""

from collections import defaultdict
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from ..errors import ScheduleError
from .actions import RECEIVES, SENDS, Action, ActionKind, Cell, Schedule

_SEND = {
    ActionKind.FORWARD: (1, ActionKind.SEND_F),
    ActionKind.BACKWARD: (-1, ActionKind.SEND_B),
    ActionKind.INPUT_GRAD: (-1, ActionKind.SEND_B),
}


def result(action: Action) -> Action:
    """Names what an action hands to the neighbouring stage: a B and an I hand over the same gradient."""
    return (
        Action(action.stage, ActionKind.BACKWARD, action.microbatch) if action.kind is ActionKind.INPUT_GRAD else action
    )


def source(action: Action, stages: int) -> Action | None:
    """The neighbouring stage's `result` that this action reads."""
    stage, kind, microbatch = action
    if kind is ActionKind.FORWARD:
        return Action(stage - 1, kind, microbatch) if stage > 0 else None
    return Action(stage + 1, ActionKind.BACKWARD, microbatch) if kind in _SEND and stage + 1 < stages else None


def send_of(action: Action, placement: tuple[int, ...]) -> Action | None:
    """The send that carries this action's result, if another rank reads it."""
    stage, kind, microbatch = action
    if kind not in _SEND:
        return None
    offset, send = _SEND[kind]
    crosses = 0 <= stage + offset < len(placement) and placement[stage + offset] != placement[stage]
    return Action(stage, send, microbatch) if crosses else None


def dependencies(schedule: Schedule) -> dict[Cell, list[Cell]]:
    """What each compute cell and each transfer of a well-formed schedule waits for.

    A transfer is named by its send. In a lowered schedule it follows NCCL: it starts once both ranks have reached
    it and their previous transfer is done. Otherwise it waits only for the cell whose result it carries.
    """
    placement, stages, lowered = schedule.placement, schedule.stages, schedule.lowered
    makers = {result(a): cell for row in schedule.rows for cell in row if cell.computes for a in cell.actions}
    graph: dict[Cell, list[Cell]] = defaultdict(list)
    for row in schedule.rows:
        previous: list[Cell] = []
        last_transfer: dict[int, Action] = {}
        for cell in row:
            if cell.computes:
                needs = graph[cell] = list(previous)
                previous = [cell]
                for action in cell.actions:
                    if (made := source(action, stages)) is None or makers[made] is cell:
                        continue
                    send = send_of(made, placement)
                    needs.append(send or makers[made])
                    if send and not lowered:
                        graph[send] = [makers[made]]
            elif isinstance(cell, Action) and (cell.kind in SENDS or cell.kind in RECEIVES):
                send, peer = cell if cell.kind in SENDS else cell.other_end, schedule.peer(cell)
                graph[send] += previous
                if send is cell and peer in last_transfer:
                    graph[send].append(last_transfer[peer])
                last_transfer[peer] = send
    return dict(graph)


def running_order(schedule: Schedule, graph: dict[Cell, list[Cell]]) -> list[Cell]:
    """An order in which the graph can run; if there is none, an error that shows the cycle."""
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise ScheduleError(_describe(schedule, reversed(error.args[1][1:]))) from None


def _describe(schedule: Schedule, cycle: Iterable[Cell]) -> str:
    def place(cell: Cell) -> str:
        action = cell.actions[0]
        rank = schedule.placement[action.stage]
        if cell.computes:
            return f"rank {rank}, cell {cell}"
        return f"rank {rank}, cell {cell} (to {action.other_end} on rank {schedule.peer(action)})"

    lines = []
    shown = (cell for cell in cycle if cell.computes or schedule.lowered)
    for _, group in groupby(shown, key=lambda cell: (cell.computes, schedule.placement[cell.actions[0].stage])):
        run = list(group)  # of a stretch of one row, only the ends tell the reader anything
        lines += [place(cell) for cell in dict.fromkeys((run[0], run[-1]))]
    chain = "".join(f"\n  waits for {line}" for line in [*lines[1:], lines[0]])
    return (
        f"the ranks deadlock in a cycle:\n  {lines[0]}{chain}\nMove one of these cells before the one that it follows."
    )
