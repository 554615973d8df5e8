"""Follows the user's loop under a pipeline: forward runs the whole schedule, and backward delivers its gradients."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...capture import Call, Capture, Captures
from ...capture.guarded import stale_backward
from ...capture.structure import unflatten
from ...distributed.control.plane import ControlPlane
from ...errors import CaptureError, Error, RankError, UsageError
from ...ir import Axis, Plan, Role
from ...ir.aten import is_random
from ...ir.ops import COMPUTE
from ...ir.values import Key, Sizes, describe, evaluate
from ...torch_compat.autograd import keeps_graph
from ..agreement import Planner
from ..bridge import attach
from ..comm_context import CommContext
from ..engine import Engine
from ..executor import Run
from ..gradients import Backward
from ..initialise import seeded
from ..weights import Weights
from .eager import EagerModules
from .header import Header
from .scale import LossScale, rescale
from .step import Batch, ScheduleRun
from .watched import Watched
from .withheld import Withheld


class PipelinePlanner(Protocol):
    """The compiler, as a pipeline's runtime sees it."""

    captures: Captures

    @property
    def is_cut(self) -> bool: ...

    def cut(self, call: Call) -> None: ...

    def capture(self, call: Call) -> tuple[Capture, Sizes]: ...

    def placement(self) -> Plan: ...


class _AnyRank(IntFlag):
    """What holds in a call for at least one rank."""

    RUNS_EAGERLY = auto()
    NOT_LINEAR = auto()  # its backward must be fed the very tangent that DDP would feed it


@dataclass(frozen=True)
class _Summary:
    """What each call needs to know of a capture: digests for ranks to compare, and whether it may draw at random."""

    graph: str
    staging: str
    draws: bool

    @staticmethod
    def of(capture: Capture, plan: Plan, device: torch.device) -> _Summary:
        assert plan.staging
        trace, constants = capture.trace, [tensor.tolist() for tensor in capture.constants.values()]
        graph = re.sub(rf"\b{device.type}:\d+", device.type, str(trace.graph))  # each rank names its own device
        return _Summary(
            _digest(f"{graph}{trace.operands}{constants}"),
            _digest([plan.staging.placement, plan.staging.blocks, plan.trains and plan.staging.schedule.rows]),
            bool(capture.opaque) or any(map(is_random, trace.graph.nodes)),
        )


@dataclass
class _Kept:
    """What forward leaves for backward: gradients for a loss of scale one."""

    plan: Plan
    capture: Capture
    fields: list[str]  # of the outputs that autograd knows
    loss: int  # its position among them
    trainable: list[str]
    used: set[str]
    syncs: bool  # the call was made outside `no_sync`
    averaged: bool  # if not, the gradients are sums over the batches
    linear: bool
    gradients: dict[Key, Tensor | None] | None
    watched: Watched | None = None


def cut_for(example: Call, stager: PipelinePlanner, control: ControlPlane, device: torch.device, rank: int) -> None:
    """Collective: cut the stages for the example of `rank`."""
    header = Header(device)
    stager.cut(header.stand_in(control.all_gather_object("compile", header.describe(example), [rank])[0], example))


class PipelineEngine(Engine):
    """The `Engine` of a pipelined model."""

    def __init__(
        self, stager: PipelinePlanner, planner: Planner, comm_context: CommContext, weights: Weights, placed: Plan
    ) -> None:
        super().__init__(stager.captures, planner, comm_context, weights, placed)
        self.stager, self._header = stager, Header(comm_context.device)
        self._ranks = comm_context.group(Axis.PIPELINE)
        self._plans: WeakKeyDictionary[Capture, dict[tuple[bool, bool], Plan]] = WeakKeyDictionary()
        self._summaries: WeakKeyDictionary[Capture, _Summary] = WeakKeyDictionary()
        self._connected: set[Any] = set()
        self._scale = LossScale(comm_context)
        comm_context.prepare(COMPUTE, Axis.PIPELINE)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call.of(args, kwargs, self.weights.parameters, self.comm_context.device.type)
        with self.collectively():
            batches, refusal, any_rank, buffers = self._prepare(call)
        if refusal:  # every rank raises, so none waits, and the model stays usable
            raise refusal
        own = batches[self._ranks.index(self.comm_context.rank)]
        with self.collectively():
            alike = self.placed.buffers if self.buffers.follow(buffers) else ()
            eager = EagerModules(self.model, {path for batch in batches for path in batch.capture.opaque})
            self._connect(own.plan, call)
            self.refresh()
            # Gradients are averaged over all ranks. The other axes' reductions divide; this one's sums.
            any_eager = _AnyRank.RUNS_EAGERLY in any_rank
            averaged = not any_eager and _AnyRank.NOT_LINEAR not in any_rank
            step = ScheduleRun(batches, self.comm_context, self.executor, alike, 1 / len(batches) if averaged else 1)
            with self._own_randomness(batches):
                gradients = self.executor.run(self._program(own.plan).forward, Run({}, step))  # type: ignore[arg-type]
            reports = []
            if any_eager:
                report = [eager.complaint(step.escaped, self.comm_context), step.custom_backward]
                reports = self.control.all_gather_object("forward", report)
        for complaint, _ in reports:
            if complaint:
                raise CaptureError(complaint)
        linear = _AnyRank.NOT_LINEAR not in any_rank and not any(custom for _, custom in reports)
        self.latest = own.plan
        if own.plan.trains and own.plan.reduces:
            self._refresh_plan = own.plan
        self.captures.succeeded(own.capture)
        self.buffers.after_forward(self.syncing and call.mode.grad)
        return self._output(own, step, gradients, averaged, linear)

    def _own_randomness(self, batches: Sequence[Batch]) -> contextlib.AbstractContextManager[None]:
        """Give each pipeline rank its own seed for the step, if the model may draw at random.

        Ranks are often seeded alike. Their stages would then all drop the same units of a microbatch.
        """
        if not any(self._summaries[batch.capture].draws for batch in batches):
            return contextlib.nullcontext()
        seed = int(torch.randint(2**31, (), device="cpu")) + self._ranks.index(self.comm_context.rank)
        return seeded(seed, self.comm_context.device)

    def _prepare(self, call: Call) -> tuple[list[Batch], Error | None, _AnyRank, int]:
        """Collective: exchange the ranks' calls, and trace and plan those of this pipeline.

        Every rank of a pipeline traces all of its calls, in one order, and must arrive at the same graphs. Returns the
        batches, the error to raise if any, what holds on any rank, and the buffers' flags.
        """
        mesh, description = self.comm_context.mesh, self._header.describe(call)
        reduces = self.syncing or mesh.replica * mesh.shard == 1 or (self.strategy.zero >= 2 and mesh.shard > 1)
        reduces |= not call.mode.grad
        facts = {
            "gradients enabled": call.mode.grad,
            "autocast": str(call.mode.autocast),
            "training": self.model.training,
            "outside no_sync": reduces,
            "requires_grad of each parameter": "".join("01"[flag] for flag in call.trainable),
            **self._progress(),
        }
        edits = self.weights.edits
        edits.refuse_ties()
        agreed = self.control.check_equal("forward", facts, edits.flags() << 1 | bool(self.gradients.unreduced()))
        first, *descriptions = self.control.all_gather_object("forward", description, [0, *self._ranks])
        of_edits, unreduced = divmod(agreed.result(), 2)
        edits.verify(of_edits)
        accumulates = call.mode.grad and bool(unreduced or not reduces)
        batches, refusal, found = [], None, dict[str, tuple[Call, Capture, Sizes, Plan]]()
        try:
            if not self.stager.is_cut:
                self.stager.cut(self._header.stand_in(first, call))
            for rank, text in zip(self._ranks, descriptions):
                if text not in found:
                    other = call if text == description else self._header.stand_in(text, call)
                    capture, sizes = self.stager.capture(other)
                    found[text] = other, capture, sizes, self._plan(capture, reduces, accumulates)
                batches.append(Batch(call if rank == self.comm_context.rank else found[text][0], *found[text][1:]))
        except Error as error:
            refusal = error
        summaries = [self._summaries[batch.capture] for batch in batches]
        digests = _digest([summary.graph for summary in summaries]), [summary.staging for summary in summaries[:1]]
        flags = _AnyRank.RUNS_EAGERLY * any(batch.capture.opaque for batch in batches)
        flags |= _AnyRank.NOT_LINEAR * any(not batch.plan.trace.linear for batch in batches if batch.plan.trace)
        header = self.control.check_equal("forward", flags=int(flags) | self.buffers.flags() << len(_AnyRank))
        reports = self.control.all_gather_object("forward", [refusal and str(refusal), *digests])
        buffers, any_rank = divmod(header.result(), 1 << len(_AnyRank))
        return batches, refusal or self._disagreement(reports), _AnyRank(any_rank), buffers

    def _disagreement(self, reports: list[Any]) -> Error | None:
        for rank, (refusal, *_) in enumerate(reports):
            if refusal:
                return RankError(f"Rank {rank} cannot run this call: {refusal}")
        for rank, (_, digest, staging) in enumerate(reports):
            if staging != reports[0][2]:
                return UsageError(
                    f"Ranks 0 and {rank} arrive at different stages or schedules: their schedule files, or their "
                    f"kinds of device, differ. Give every rank the same file, or set cuts and schedule."
                )
            if digest != reports[first := self.comm_context.mesh.group(rank, Axis.PIPELINE)[0]][1]:
                return UsageError(
                    f"Ranks {first} and {rank} share a pipeline, but trace different graphs for the same call: an "
                    f"attribute of the model differs between them, or a global or a closure that forward or loss_fn "
                    f"reads. Pass what differs as an argument of forward; loss_fn finds it in its batch."
                )
        return None

    def _plan(self, capture: Capture, reduces: bool, accumulates: bool) -> Plan:
        plans = self._plans.setdefault(capture, {})
        if (reduces, accumulates) not in plans:
            plans[reduces, accumulates] = self.planner.plan(
                capture, self.planner.own_order(capture), reduces, accumulates
            )
            self._summaries[capture] = _Summary.of(capture, plans[reduces, accumulates], self.comm_context.device)
        return plans[reduces, accumulates]

    def _connect(self, plan: Plan, call: Call) -> None:
        """Set up the streams that a plan uses, and place the parameters that were left whole until the first call."""
        assert plan.staging and self.placed.staging
        if not self.placed.staging.placement:
            self.placed = self._refresh_plan = self.stager.placement()
            with torch.inference_mode(False):
                self.weights.place(self.placed)
            self.connect(self.placed)
        if (kind := (plan.trains, plan.reduces, plan.accumulates, call.trainable)) not in self._connected:
            self._connected.add(kind)
            for pair, stream in plan.staging.links().items():
                self.comm_context.prepare(stream, Axis.PIPELINE, pair)
            self.connect(plan)

    def _output(self, own: Batch, step: ScheduleRun, gradients: dict[Key, Any], averaged: bool, linear: bool) -> Any:
        capture, trace = own.capture, own.capture.trace
        for key, tensor in step.returned.items():
            if key.role is Role.STATE:
                capture.state[key.name].get().data.copy_(tensor)
        fields = [names[0] if names else str(index) for index, names in enumerate(trace.fields)]
        outputs = {int(key.name): tensor for key, tensor in step.returned.items() if key.role is Role.OUTPUT}
        repeats = {index: first for index, first in capture.kinship.repeats.items() if {index, first} <= outputs.keys()}
        outputs = {index: tensor for index, tensor in outputs.items() if index not in repeats}
        if own.plan.trains:
            (loss,) = (int(value.name) for value in trace.operands if value.role is Role.TANGENT)
            trainable = [name for name, parameter in self.weights.parameters.items() if parameter.requires_grad]
            loss = repeats.get(loss, loss)
            known, place = [fields[index] for index in outputs], list(outputs).index(loss)
            kept = _Kept(
                own.plan, capture, known, place, trainable, step.used, self.syncing, averaged, linear, gradients
            )
            leaves = [self.weights.parameters[name] for name in trainable]
            flags = [capture.differentiable[index] for index in outputs]
            attached = attach(list(outputs.values()), flags, leaves, lambda tangents: self._deliver(kept, tangents))
            outputs = dict(zip(outputs, attached))
            others = {fields[index]: t for index, t in outputs.items() if t.requires_grad and index != loss}
            kept.watched = Watched(others, outputs[loss], self.control)
        outputs |= {index: outputs[first] for index, first in repeats.items()}
        for key, node in trace.results.items() if len(outputs) < len(fields) else ():
            if key.role is Role.OUTPUT and (index := int(key.name)) not in outputs:
                value = describe(key.role, key.name, node.meta["val"])
                shape = [evaluate(size, own.sizes) for size in value.shape]
                outputs[index] = Withheld(fields[index], shape, value.dtype, self.comm_context.device)
        assert capture.output
        return unflatten([outputs[index] for index in range(len(fields))], capture.output, own.sizes)

    def _deliver(self, kept: _Kept, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        plan, given, parameters = kept.plan, kept.gradients, self.weights.parameters
        with self.collectively():
            if given is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time, after its saved values were freed. "
                    "Pass retain_graph=True to the first backward."
                )
            backward = self.gradients.join(kept.trainable, kept.syncs, plan.reduces)
            pending = set(self.gradients.unreduced()) if plan.accumulates else set()
            refusal = _refusal(kept, tangents, backward)
            flags = self.gradients.flags(kept.used | pending) << 1 | bool(refusal)
            flags = self.control.check_equal("backward", self._progress(), flags).result()
            self._stepped = False
        if flags & 1:
            reports = self.control.all_gather_object("backward", refusal)
            raise UsageError(next(f"On rank {rank}, {report}" for rank, report in enumerate(reports) if report))
        scale = self._scale.agree(tangents[kept.loss], kept.linear)
        scale = scale if kept.averaged else scale / len(self._ranks)
        with self.collectively():
            if keeps_graph():
                given = {key: None if tensor is None else tensor.clone() for key, tensor in given.items()}
            else:
                kept.gradients = None
            rescale([tensor for tensor in given.values() if tensor is not None], scale)
            if graph := self._program(plan).backward:
                totals = self.gradients.take(backward, kept.trainable, plan.reduces)
                given |= {Key(Role.PENDING, n): t if t is not None and t.numel() else None for n, t in totals.items()}
                given = self.executor.run(graph, Run(given))
            found = {key.name: tensor for key, tensor in given.items() if tensor is not None}
            used = self.gradients.named(flags >> 1).intersection(kept.trainable)
            # A rank that does not hold a parameter has an empty part of its gradient.
            parts = {name: found[name] if name in found else parameters[name].local.new_empty(0) for name in used}  # type: ignore[attr-defined]
            if plan.reduces:
                gradients = self.gradients.deliver(backward, parts, {})
            else:
                gradients = self.gradients.keep(backward, parts)
        return [gradients.get(name) for name in kept.trainable]


def _digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:16]


def _refusal(kept: _Kept, tangents: Sequence[Tensor | None], backward: Backward) -> str | None:
    """Say what this rank's script asks of backward that it is too late to do, if anything."""
    for index, field in enumerate(kept.fields):
        if index != kept.loss and tangents[index] is not None:
            return (
                f"the loss uses the output {field!r}, but a pipeline has run backward for the model's own loss only. "
                f"Compute the whole loss in autopar.compile(..., loss_fn=...)."
            )
    for name in sorted(backward.seen_here):
        asks = "torch.autograd.grad asks for" if name in backward.returned else "a hook waits for"
        return (
            f"{asks} that rank's own gradient of {name}, but a pipeline only has the sum over all ranks' batches. "
            f"Read or edit `.grad` after backward, or leave pipeline out."
        )
    for change in kept.capture.changes_in_backward():
        return f"a pipeline has run backward inside forward. {stale_backward(change)}"
    return kept.watched.refusal() if kept.watched else None
