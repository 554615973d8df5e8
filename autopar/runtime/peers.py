"""Tells each rank of a pipeline or a team the others' calls, since it works on their batches too.

In a steady step a rank hears only from those peers. What the whole world must know travels as flags.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntFlag, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..capture import Call, Capture
from ..distributed.control.plane import ControlPlane
from ..errors import Error, RankError, UsageError
from ..ir import Axis, Plan
from .agreement import Agreement, Planner
from .comm_context import CommContext
from .edits import Edits, digest_flags, digests_differ
from .group import unshared
from .header import Header
from .meeting import Batch, Meeting


class _AnyRank(IntFlag):
    """What holds in a call for at least one rank. Above these, a header carries one more set of flags."""

    NOT_CUT = auto()
    HAS_PENDING = auto()  # gradients from under `no_sync`
    REFUSES = auto()
    UNCOVERED = auto()  # it cannot follow the agreed order
    RUNS_EAGERLY = auto()
    NOT_LINEAR = auto()
    VALIDATES = auto()
    OTHER_GRAPHS = auto()  # than one of its peers


@dataclass(frozen=True)
class _Summary:
    """What each call needs to know of a capture. Ranks compare the digests."""

    graph: int
    staging: int
    draws: bool
    linear: bool

    @staticmethod
    def of(capture: Capture, plan: Plan, device: torch.device) -> _Summary:
        assert plan.trace
        staging = plan.staging
        trace, constants = capture.trace, [tensor.tolist() for tensor in capture.constants.values()]
        graph = re.sub(rf"\b{device.type}:\d+", device.type, str(trace.graph))  # each rank names its own device
        return _Summary(
            _digest(f"{graph}{trace.operands}{constants}"),
            _digest(staging and [staging.placement, staging.blocks, plan.trains and staging.schedule.rows]),
            bool(capture.opaque) or capture.draws,
            plan.trace.linear,
        )


def cut_for(call: Call, planner: Planner, control: ControlPlane, rank: int) -> Call:
    """Collective: cut the stages and split the layers for the call of `rank`. Returns what stands in for it."""
    header = Header(planner.captures.settings.device)
    common = header.stand_in(control.all_gather_object("compile", header.describe(call), [rank])[0], call)
    planner.cut(common)
    return common


class Peers:
    """The ranks of this rank's pipeline, and their teams.

    Each traces all their calls, in one order, and must get the same graphs.
    """

    def __init__(
        self,
        planner: Planner,
        agreement: Agreement,
        edits: Edits,
        comm_context: CommContext,
        is_due: Callable[[Capture], bool],
        shares_batch: bool,
    ) -> None:
        """`is_due` says whether a capture is due for validation."""
        self._planner, self._agreement, self._edits, self._is_due = planner, agreement, edits, is_due
        self._comm_context, self._control = comm_context, comm_context.control
        self._groups, self._shares_batch = self._groups_of(comm_context.rank), shares_batch
        self._ranks, self._header = [rank for group in self._groups for rank in group], Header(comm_context.device)
        mesh, rank = comm_context.mesh, comm_context.rank
        self._pp_rank, self._member = mesh.coordinate(rank, Axis.PIPELINE), rank % mesh.team_size
        self._summaries: WeakKeyDictionary[Capture, _Summary] = WeakKeyDictionary()

    def _groups_of(self, rank: int) -> list[tuple[int, ...]]:
        """A rank's peers: the team at each place in its pipeline."""
        mesh = self._comm_context.mesh
        return [mesh.team(other) for other in mesh.group(rank, Axis.PIPELINE)]

    def meet(self, call: Call, facts: Mapping[str, object], reduces: bool, has_pending: bool, buffers: int) -> Meeting:
        """Collective: check that all ranks have the same `facts`, and plan the peers' calls.

        It takes three headers: for the calls, for their captures, and for their plans.
        """
        control, agreement, description = self._control, self._agreement, self._header.describe(call)
        flags = _AnyRank.NOT_CUT * (not self._planner.is_cut) | _AnyRank.HAS_PENDING * has_pending
        of_calls, edits, descriptions = self._exchange(flags, self._edits.flags(), facts, description)
        self._edits.verify(edits)
        accumulates = call.mode.grad and (_AnyRank.HAS_PENDING in of_calls or not reduces)
        first = control.all_gather_object("forward", description, [0])[0] if _AnyRank.NOT_CUT in of_calls else None
        try:
            if first and not self._planner.is_cut:
                self._planner.cut(self._header.stand_in(first, call))
            groups, refusal = self._capture(call, description, descriptions), None
            captures = [self._planner.together([batch.capture for batch in group]) for group in groups]
            # A pass's error is a refusal too.
            proposed = [agreement.executable(each, agreement.proposal(each), reduces, accumulates) for each in captures]
        except Error as error:
            groups, captures, proposed, refusal = [], [], [], error
        batches = [group[self._member] for group in groups]
        summaries = [self._summaries[batch.capture] for group in groups for batch in group]
        graphs = [_digest([summary.graph for summary in summaries]), _digest([each.transfers for each in proposed])]
        # All ranks must have the same of these.
        common = [summaries[0].staging if summaries else 0, _digest([each.deliveries for each in proposed])]
        flags = _AnyRank.REFUSES * bool(refusal) | _AnyRank.UNCOVERED * (not agreement.covers(captures))
        flags |= _AnyRank.RUNS_EAGERLY * any(batch.capture.opaque for group in groups for batch in group)
        flags |= _AnyRank.NOT_LINEAR * (not all(summary.linear for summary in summaries))
        flags |= _AnyRank.VALIDATES * (bool(batches) and self._is_due(batches[self._pp_rank].capture))
        of_captures, commons, theirs = self._exchange(flags, digest_flags(_digest(common)), {}, graphs)
        if _AnyRank.REFUSES in of_captures or digests_differ(commons):
            return self._refuse(refusal, graphs, common)

        order = agreement.follow("forward", captures, _AnyRank.UNCOVERED in of_captures)
        executables = [agreement.executable(capture, order, reduces, accumulates) for capture in captures]
        own = executables[self._pp_rank]
        flags = _AnyRank.OTHER_GRAPHS * any(each != graphs for each in theirs.values())
        of_plans, buffers, _ = self._exchange(flags, buffers, {"collectives": own.sequence})
        if _AnyRank.OTHER_GRAPHS in of_plans:
            return self._refuse(None, graphs, common)
        self._comm_context.connect(own.streams)
        eager, linear = _AnyRank.RUNS_EAGERLY in of_captures, _AnyRank.NOT_LINEAR not in of_captures
        draws = len(self._ranks) > 1 and any(summary.draws for summary in summaries)
        validates = _AnyRank.VALIDATES in of_captures
        meeting = Meeting(batches, executables, order, buffers, validates=validates, draws=draws, planned=captures)
        return replace(meeting, runs_eagerly=eager, linear=linear, members=() if self._shares_batch else groups)

    def _exchange(
        self, flags: int, others: int, facts: Mapping[str, object], letter: object = None
    ) -> tuple[_AnyRank, int, dict[int, Any]]:
        """Collective: return the OR of all ranks' two sets of flags, and the letters from the peers."""
        letters = {} if letter is None else dict.fromkeys(self._ranks, letter)
        header = self._control.check_equal("forward", facts, others << len(_AnyRank) | int(flags), letters)
        others, flags = divmod(header.result(), 1 << len(_AnyRank))
        return _AnyRank(flags), others, header.letters()

    def _capture(self, call: Call, own: str, descriptions: Mapping[int, str]) -> list[list[Batch]]:
        planner, found = self._planner, dict[str, Batch]()
        for first, *others in self._groups if self._shares_batch else ():
            for rank in (rank for rank in others if descriptions[rank] != descriptions[first]):
                raise unshared(
                    self._comm_context.mesh, first, rank, "their calls differ in shapes, dtypes or arguments"
                )
        for text in dict.fromkeys(descriptions[rank] for rank in self._ranks):
            other = call if text == own else self._header.stand_in(text, call)
            capture, sizes = planner.capture(other)
            found[text] = Batch(other, capture, sizes)
            if capture not in self._summaries:
                self._summaries[capture] = _Summary.of(capture, planner.outline(capture), self._comm_context.device)
        return [[found[descriptions[rank]] for rank in group] for group in self._groups]

    def _refuse(self, refusal: Error | None, graphs: list[int], common: list[int]) -> Meeting:
        """Collective: hear from all ranks, to name those at fault."""
        reports = self._control.all_gather_object("forward", [refusal and str(refusal), graphs, common])
        return Meeting(refusal=refusal or next(self._disagreements(reports)))

    def _disagreements(self, reports: list[Any]) -> Iterator[Error]:
        for rank, (refusal, *_) in enumerate(reports):
            if refusal:
                yield RankError(f"Rank {rank} cannot run this call: {refusal}")
        for rank, (_, digests, (staging, deliveries)) in enumerate(reports):
            if staging != reports[0][2][0]:
                yield UsageError(
                    f"Ranks 0 and {rank} arrive at different stages or schedules: their schedule files, or their "
                    f"kinds of device, differ. Give every rank the same file, or set cuts and schedule."
                )
            expected = reports[first := self._groups_of(rank)[0][0]][1]
            if digests[0] != expected[0]:
                what = "a pipeline" if len(self._groups) > 1 else self._comm_context.mesh.team_name
                yield UsageError(
                    f"Ranks {first} and {rank} share {what}, but trace different graphs for the same call: an "
                    f"attribute of the model differs between them, or a global or a closure that forward or loss_fn "
                    f"reads. Pass what differs as an argument of forward; loss_fn finds it in its batch."
                )
            if deliveries != reports[0][2][1] and self._comm_context.mesh.expert > 1:
                yield UsageError(
                    f"Ranks 0 and {rank} compute each other's tokens, but their calls run other layers of experts, or "
                    f"run them otherwise. A layer that one rank skips, all must: seed such choices alike, and give the "
                    f"experts the same attributes everywhere. Or leave expert out."
                )
            if digests != expected:
                yield UsageError(
                    f"Ranks {first} and {rank} would send their activations in different orders: a pass treats their "
                    f"parts differently. Leave it out of passes, or choose a tensor degree that splits evenly."
                )


def _digest(value: object) -> int:
    return int(hashlib.sha256(str(value).encode()).hexdigest()[:16], 16)
