"""Tells each rank of a pipeline the others' calls, since their batches are its microbatches too.

In a steady step a rank hears only from its own pipeline. What the whole world must know travels as flags.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...capture import Call, Capture
from ...distributed.control.plane import ControlPlane
from ...errors import Error, RankError, UsageError
from ...ir import Axis, Plan
from ...ir.aten import is_random
from ..agreement import Planner
from ..comm_context import CommContext
from ..edits import digest_flags, digests_differ
from .batches import Batch
from .header import Header


class _AnyRank(IntFlag):
    """What holds in a call for at least one rank."""

    NOT_CUT = auto()
    HAS_PENDING = auto()
    REFUSES = auto()
    RUNS_EAGERLY = auto()
    NOT_LINEAR = auto()


@dataclass(frozen=True)
class Meeting:
    """The batches that this rank works on in one call, and what holds for all ranks' calls."""

    batches: Sequence[Batch]
    refusal: Error | None = None  # every rank has one, or none has
    has_pending: bool = False  # gradients from under `no_sync`
    runs_eagerly: bool = False  # some module
    linear: bool = True  # if not, backward must be fed the very tangent that DDP would feed it
    draws: bool = False  # these batches' graphs may draw at random


@dataclass(frozen=True)
class _Summary:
    """What each call needs to know of a capture. Ranks compare the digests."""

    graph: int
    staging: int
    draws: bool
    linear: bool

    @staticmethod
    def of(capture: Capture, plan: Plan, device: torch.device) -> _Summary:
        assert plan.staging and plan.trace
        trace, constants = capture.trace, [tensor.tolist() for tensor in capture.constants.values()]
        graph = re.sub(rf"\b{device.type}:\d+", device.type, str(trace.graph))  # each rank names its own device
        return _Summary(
            _digest(f"{graph}{trace.operands}{constants}"),
            _digest([plan.staging.placement, plan.staging.blocks, plan.trains and plan.staging.schedule.rows]),
            bool(capture.opaque) or any(map(is_random, trace.graph.nodes)),
            plan.trace.linear,
        )


def cut_for(call: Call, planner: Planner, control: ControlPlane, rank: int) -> None:
    """Collective: cut the stages for the call of `rank`."""
    header = Header(planner.captures.settings.device)
    planner.cut(header.stand_in(control.all_gather_object("compile", header.describe(call), [rank])[0], call))


class Peers:
    """The ranks of this rank's pipeline. Each traces all their calls, in one order, and must get the same graphs."""

    def __init__(self, planner: Planner, comm_context: CommContext) -> None:
        self._planner, self._comm_context, self._control = planner, comm_context, comm_context.control
        self._ranks, self._header = comm_context.group(Axis.PIPELINE), Header(comm_context.device)
        self._summaries: WeakKeyDictionary[Capture, _Summary] = WeakKeyDictionary()

    def meet(self, call: Call, facts: Mapping[str, object], has_pending: bool) -> Meeting:
        """Collective: check that all ranks have the same `facts`, and capture the calls of this pipeline."""
        control, description = self._control, self._header.describe(call)
        flags = _AnyRank.NOT_CUT * (not self._planner.is_cut) | _AnyRank.HAS_PENDING * has_pending
        header = control.check_equal("forward", facts, flags, dict.fromkeys(self._ranks, description))
        flags = header.result()
        first = control.all_gather_object("forward", description, [0])[0] if flags & _AnyRank.NOT_CUT else None
        batches, refusal = list[Batch](), None
        try:
            if first and not self._planner.is_cut:
                self._planner.cut(self._header.stand_in(first, call))
            batches = self._capture(call, description, header.letters())
        except Error as error:
            refusal = error

        summaries = [self._summaries[batch.capture] for batch in batches]
        graphs, staging = _digest([summary.graph for summary in summaries]), summaries[0].staging if summaries else 0
        flags |= _AnyRank.REFUSES * bool(refusal) | _AnyRank.RUNS_EAGERLY * any(b.capture.opaque for b in batches)
        flags |= _AnyRank.NOT_LINEAR * (not all(summary.linear for summary in summaries))
        flags |= digest_flags(staging) << len(_AnyRank)
        header = control.check_equal("forward", flags=flags, letters=dict.fromkeys(self._ranks, graphs))
        stagings, flags = divmod(header.result(), 1 << len(_AnyRank))
        differ = control.check_equal("forward", flags=len(set(header.letters().values())) > 1).result()
        if differ or flags & _AnyRank.REFUSES or digests_differ(stagings):
            reports = control.all_gather_object("forward", [refusal and str(refusal), graphs, staging])
            return Meeting(batches, refusal or self._disagreement(reports))
        return Meeting(
            batches,
            has_pending=bool(flags & _AnyRank.HAS_PENDING),
            runs_eagerly=bool(flags & _AnyRank.RUNS_EAGERLY),
            linear=not flags & _AnyRank.NOT_LINEAR,
            draws=any(summary.draws for summary in summaries),
        )

    def _capture(self, call: Call, own: str, descriptions: Mapping[int, str]) -> list[Batch]:
        planner, found = self._planner, dict[str, Batch]()
        for text in dict.fromkeys(descriptions[rank] for rank in self._ranks):
            other = call if text == own else self._header.stand_in(text, call)
            capture, sizes = planner.capture(other)
            found[text] = Batch(other, capture, sizes)
            if capture not in self._summaries:
                self._summaries[capture] = _Summary.of(capture, planner.outline(capture), self._comm_context.device)
        return [found[descriptions[rank]] for rank in self._ranks]

    def _disagreement(self, reports: list[Any]) -> Error:
        for rank, (refusal, *_) in enumerate(reports):
            if refusal:
                return RankError(f"Rank {rank} cannot run this call: {refusal}")
        for rank, (_, digest, staging) in enumerate(reports):
            if staging != reports[0][2]:
                return UsageError(
                    f"Ranks 0 and {rank} arrive at different stages or schedules: their schedule files, or their "
                    f"kinds of device, differ. Give every rank the same file, or set cuts and schedule."
                )
            if digest != reports[first := self._comm_context.mesh.group(rank, Axis.PIPELINE)[0]][1]:
                break
        return UsageError(
            f"Ranks {first} and {rank} share a pipeline, but trace different graphs for the same call: an "
            f"attribute of the model differs between them, or a global or a closure that forward or loss_fn "
            f"reads. Pass what differs as an argument of forward; loss_fn finds it in its batch."
        )


def _digest(value: object) -> int:
    return int(hashlib.sha256(str(value).encode()).hexdigest()[:16], 16)
