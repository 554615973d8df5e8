"""The rules of a schedule. A broken one is reported with its rank and its cell."""

from collections import defaultdict
from collections.abc import Iterator

from ..errors import ScheduleError
from .actions import COMPUTE, SENDS, TRANSFERS, Action, ActionKind, Cell, Overlap, Schedule, check_counts, check_size
from .dependencies import dependencies, result, running_order, send_of, source

F, B, I, W = ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD, ActionKind.WEIGHT_GRAD  # noqa: E741
_FOLLOWS = {B: F, I: F, W: I}

_Faults = Iterator[tuple[Cell, str]]


def validate(
    schedule: Schedule, *, ranks: int | None = None, microbatches: int | None = None, training: bool = False
) -> None:
    """Raise `ScheduleError` unless every microbatch runs exactly once through every stage, without deadlock.

    `ranks`, `microbatches` and `training` say what the caller is about to run, where that is known.
    """
    if ranks is not None and ranks != schedule.ranks:
        raise ScheduleError(
            f"the schedule has {schedule.ranks} rows, but the pipeline has {ranks} ranks.\n"
            f"Write one row for each rank, or use {schedule.ranks} ranks."
        )
    check_form(schedule)
    if microbatches is not None and microbatches != schedule.microbatches:
        raise ScheduleError(
            f"the schedule runs {schedule.microbatches} microbatches, but {microbatches} were asked for.\n"
            f"Set microbatches to {schedule.microbatches}."
        )
    if training and not schedule.trains:
        raise ScheduleError(
            "the schedule has only forwards, so it cannot train.\nAdd a B, or an I and a W, for each F."
        )
    running_order(schedule, dependencies(schedule))


def check_form(schedule: Schedule) -> None:
    """Check every rule but freedom from deadlock."""
    check_counts(stages=schedule.stages, microbatches=schedule.microbatches)
    check_size(schedule.stages, schedule.microbatches)
    if set(schedule.placement) != set(range(schedule.ranks)):
        for rank in range(schedule.ranks):  # a stray cell is the likelier cause, and the better clue
            _report(rank, _cells(schedule, rank))
        raise ScheduleError(f"each of the {schedule.ranks} ranks needs a stage; they are on {schedule.placement}.")
    # Each rule may rely on those before it, on every rank.
    for rule in [_cells, _complete, _ordered] + ([_transfers, _residency, _reductions] if schedule.lowered else []):
        for rank in range(schedule.ranks):
            _report(rank, rule(schedule, rank))
    if schedule.lowered:
        _check_pair_order(schedule)


def _report(rank: int, faults: _Faults) -> None:
    for cell, rule in faults:
        raise ScheduleError(f"rank {rank}, cell {cell}: {rule}")


def _cells(schedule: Schedule, rank: int) -> _Faults:
    seen, own, microbatches = set(), set(schedule.stages_of(rank)), range(schedule.microbatches)
    for cell in schedule.rows[rank]:
        if isinstance(cell, Overlap) and {cell.first.kind, cell.second.kind} not in ({F, B}, {F, I}):
            yield cell, "an overlapped cell holds one forward (F) and one backward (B or I)."
        for action in cell.actions:
            stage, kind, microbatch = action
            if stage not in own:
                if stage not in range(schedule.stages):
                    yield cell, f"stage {stage} is out of range: stages are numbered 0 to {schedule.stages - 1}."
                yield cell, f"stage {stage} is also on rank {schedule.placement[stage]}; a stage lives on one rank."
            if kind not in COMPUTE and kind not in TRANSFERS:
                if microbatch is not None:
                    yield cell, f"{kind} takes no microbatch number."
                continue
            if microbatch is None:
                yield cell, f"{kind} needs a microbatch number."
            if microbatch not in microbatches:
                yield cell, f"microbatch {microbatch} is out of range: they are numbered 0 to {microbatches[-1]}."
            if action in seen:
                yield cell, f"{action} is a duplicate; each action runs once."
            seen.add(action)


def _complete(schedule: Schedule, rank: int) -> _Faults:
    kinds = defaultdict(set)
    for stage, kind, microbatch in schedule.actions(rank):
        kinds[stage, microbatch].add(kind)
    for stage in schedule.stages_of(rank):
        for k in range(schedule.microbatches):
            has = kinds[stage, k]
            if F not in has:
                yield Action(stage, F, k), f"missing; each stage runs all {schedule.microbatches} forwards."
            if B in has and (I in has or W in has):
                half = Action(stage, I if I in has else W, k)
                yield half, f"{Action(stage, B, k)} computes this gradient too; write a B, or an I and a W, not both."
            if (I in has) != (W in has):
                present, absent = (I, W) if I in has else (W, I)
                yield Action(stage, present, k), f"{Action(stage, absent, k)} is missing; I and W come in pairs."
            if schedule.trains and B not in has and I not in has:
                yield Action(stage, F, k), f"its backward is missing; add {Action(stage, B, k)}, or an I and a W."


def _ordered(schedule: Schedule, rank: int) -> _Faults:
    done: set[Action] = set()
    for action in schedule.actions(rank):
        stage, kind, microbatch = action
        if kind not in COMPUTE:
            continue
        if kind in _FOLLOWS and (own := Action(stage, _FOLLOWS[kind], microbatch)) not in done:
            yield action, f"it must come after {own}."
        made = source(action, schedule.stages)
        if made and schedule.placement[made.stage] == rank and made not in done:
            yield (
                action,
                f"it must come after stage {made.stage}'s {'forward' if kind is F else 'backward'}, its input.",
            )
        done.update((action, result(action)))


def _transfers(schedule: Schedule, rank: int) -> _Faults:
    placement = schedule.placement
    listed = {action: step for step, action in enumerate(schedule.actions(rank)) if action.kind in TRANSFERS}
    for step, action in enumerate(schedule.actions(rank)):
        if action.kind not in COMPUTE:
            continue
        made = source(action, len(placement))
        if made and (incoming := send_of(made, placement)):
            receive = incoming.other_end
            if receive not in listed:
                yield action, f"its receive {receive} is missing, to match {incoming} on rank {placement[made.stage]}."
            if listed.pop(receive) > step:
                yield action, f"it must come after its receive {receive}."
        if send := send_of(action, placement):
            if send not in listed:
                yield action, f"its send {send} is missing, to match {send.other_end} on rank {schedule.peer(send)}."
            if listed.pop(send) < step:
                yield send, f"it must come after {action}, whose result it sends."
    for action in listed:
        yield action, "this transfer is unmatched: no such value passes between this stage and another rank."


def _residency(schedule: Schedule, rank: int) -> _Faults:
    resident = set()
    for action in schedule.actions(rank):
        stage, kind, _ = action
        if kind is ActionKind.UNSHARD:
            if stage in resident:
                yield action, f"stage {stage} is already resident."
            resident.add(stage)
        elif (kind in COMPUTE or kind is ActionKind.RESHARD) and stage not in resident:
            yield action, f"stage {stage} is not resident; put {Action(stage, ActionKind.UNSHARD)} before it."
        elif kind is ActionKind.RESHARD:
            resident.remove(stage)
    for stage in sorted(resident):
        yield Action(stage, ActionKind.RESHARD), f"missing; stage {stage} is still resident when the step ends."


def _reductions(schedule: Schedule, rank: int) -> _Faults:
    reduced = set()
    for action in schedule.actions(rank):
        if action.kind is ActionKind.REDUCE_GRAD:
            if not schedule.trains:
                yield action, "a forward-only schedule has no gradients to reduce."
            if action.stage in reduced:
                yield action, "it comes twice; gradients are reduced once a step."
            reduced.add(action.stage)
        elif action.kind in (B, W) and action.stage in reduced:
            yield (
                Action(action.stage, ActionKind.REDUCE_GRAD),
                f"too early; {action} still adds to the gradients after it.",
            )
    for stage in schedule.stages_of(rank):
        if schedule.trains and stage not in reduced:
            yield Action(stage, ActionKind.REDUCE_GRAD), f"missing; put it after stage {stage}'s last B or W."


def _check_pair_order(schedule: Schedule) -> None:
    """Check that two ranks list their transfers with each other in the same order.

    NCCL has no tags: their k-th transfers meet, whatever they were meant to carry.
    """
    between = defaultdict(list)
    for rank in range(schedule.ranks):
        for action in schedule.actions(rank):
            if action.kind in TRANSFERS:
                between[rank, schedule.peer(action)].append(action)
    for (rank, peer), transfers in between.items():
        for ours, theirs in zip(transfers, between[peer, rank]):
            if ours.other_end != theirs:
                outcome = "deadlock" if (ours.kind in SENDS) == (theirs.kind in SENDS) else "swap their data"
                raise ScheduleError(
                    f"rank {rank}, cell {ours}: it meets {theirs} on rank {peer}, not {ours.other_end}, "
                    f"so the two would {outcome}.\nList the transfers between two ranks in the same order on both."
                )
