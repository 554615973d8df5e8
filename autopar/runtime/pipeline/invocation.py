"""Joins to autograd a call whose schedule has run backward already: `backward()` scales and delivers its gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...capture.guarded import stale_backward
from ...errors import CaptureError, UsageError
from ...ir import Axis, Role
from ...ir.bundles import OWN_INPUTS, OWN_OUTPUTS
from ...ir.values import Key
from ...torch_compat.autograd import keeps_graph
from ..bridge import attach, refuse_second_backward
from ..executor import Run
from ..gradients import Backward
from ..meeting import Meeting
from ..randomness import own_randomness
from ..replay import refuse_second_derivatives
from ..withheld import assemble
from .batches import Batches
from .eager import EagerModules
from .scale import rescale
from .watched import Watched

if TYPE_CHECKING:
    from ..engine import Engine


class ScheduledInvocation:
    """One call of a model that follows a schedule. It keeps the gradients for a loss of scale one until backward."""

    def __init__(self, engine: Engine, meeting: Meeting, syncs: bool, alike: Collection[str]) -> None:
        """`alike` names the buffers that are equal on all ranks."""
        self._engine, self._syncs, self._alike = engine, syncs, alike
        self._executable = meeting.executables[engine.pp_rank]
        _, self._capture, self._sizes = meeting.batches[engine.pp_rank]
        self._linear = meeting.linear and not self._executable.transforms_early
        # Gradients are averaged over all ranks. The data axes' reductions divide, and a tangent divides by the depth;
        # but only a linear backward may have its tangent scaled.
        self._averaged = meeting.linear and not meeting.runs_eagerly
        self._complaint: str | None = None
        self._returned: dict[Key, Tensor] = {}
        self._gradients: dict[Key, Tensor | None] | None = None
        self._used: set[str] = set()  # the parameters that have had a gradient on this rank
        self._trainable = [name for name, parameter in engine.weights.parameters.items() if parameter.requires_grad]
        self._fields: list[str] = []  # of the outputs that autograd knows
        self._loss = 0  # its position among them
        self._watched: Watched | None = None
        #: The weights that this rank's opaque modules have frozen. The next call raises, unless all ranks' have.
        self.frozen: set[str] = set()

    def forward(self, meeting: Meeting) -> None:
        """Collective: run the schedule."""
        engine, device = self._engine, self._engine.comm_context.device
        eager = EagerModules(engine.model, {path for batch in meeting.batches for path in batch.capture.opaque})
        plans = [executable.plan for executable in meeting.executables]
        tangent = 1 / len(plans) if self._averaged else 1
        index = engine.comm_context.mesh.coordinate(engine.comm_context.rank, Axis.CONTEXT)
        batches = Batches(meeting, plans, engine.pp_rank, index, device, self._alike, tangent)
        run = Run({OWN_INPUTS.key: batches.own_inputs()}, batches=batches)
        with own_randomness(engine.comm_context) if meeting.draws else contextlib.nullcontext():
            results = engine.executor.run(self._executable.forward, run)
        self._returned = {key: t for part in results.pop(OWN_OUTPUTS.key).values() for key, t in part.items()}
        self._gradients = results
        self._used = set() if engine.group and engine.group.follows else {key.name for key in results} - run.unused
        if meeting.runs_eagerly:
            frames = [microbatch.frame for microbatch in batches.microbatches.values() if microbatch.frame]
            self.frozen.update(*(frame.frozen for frame in frames))
            complaint = eager.complaint(any(frame.escapes for frame in frames), engine.comm_context)
            custom = any(frame.custom_backward for frame in frames)
            flags = engine.control.check_equal("forward", flags=bool(complaint) << 1 | custom).result()
            self._linear &= not flags & 1
            if flags >> 1:
                self._complaint = next(filter(None, engine.control.all_gather_object("forward", complaint)))

    def output(self) -> Any:
        """Return what the script gets, joined to autograd."""
        if self._complaint:  # every rank raises, so none waits, and the model stays usable
            raise CaptureError(self._complaint)
        capture, returned, self._returned = self._capture, self._returned, {}
        for key, tensor in returned.items():
            if key.role is Role.STATE:
                capture.state[key.name].get().data.copy_(tensor)
        outputs = {int(key.name): tensor for key, tensor in returned.items() if key.role is Role.OUTPUT}
        repeats = {index: first for index, first in capture.kinship.repeats.items() if {index, first} <= outputs.keys()}
        outputs = {index: tensor for index, tensor in outputs.items() if index not in repeats}
        if self._executable.plan.trains:
            (loss,) = (int(value.name) for value in capture.trace.operands if value.role is Role.TANGENT)
            outputs = self._attach(outputs, repeats.get(loss, loss))
        outputs |= {index: outputs[first] for index, first in repeats.items()}
        return assemble(outputs, capture, self._sizes, self._engine.comm_context.device)

    def _attach(self, outputs: dict[int, Tensor], loss: int) -> dict[int, Tensor]:
        capture, engine = self._capture, self._engine
        self._fields, self._loss = list(map(capture.trace.field_name, outputs)), list(outputs).index(loss)
        leaves = [engine.weights.parameters[name] for name in self._trainable]
        flags = [capture.differentiable[index] for index in outputs]
        outputs = dict(zip(outputs, attach(list(outputs.values()), flags, leaves, self._backward)))
        others = {capture.trace.field_name(i): t for i, t in outputs.items() if t.requires_grad and i != loss}
        self._watched = Watched(others, outputs[loss], engine.control)
        return outputs

    def _backward(self, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            refuse_second_derivatives("a pipeline has run backward inside the model's call")
        engine, plan, given = self._engine, self._executable.plan, self._gradients
        control, gradients, parameters = engine.control, engine.gradients, engine.weights.parameters
        with engine.collectively():
            if given is None:
                refuse_second_backward()
            backward = gradients.join(self._trainable, self._syncs, plan.reduces)
            pending = set(gradients.unreduced()) if plan.accumulates else set()
            refusal = self._refusal(tangents, backward)
            flags = gradients.flags(self._used | pending) << 1 | bool(refusal)
            flags = control.check_equal("backward", engine.progress(), flags).result()
            engine.stepped = False
        if flags & 1:
            reports = control.all_gather_object("backward", refusal)
            raise UsageError(next(f"On rank {rank}, {report}" for rank, report in enumerate(reports) if report))
        scale = engine.loss_scale.agree(tangents[self._loss], self._linear)
        scale = scale if self._averaged else scale / plan.mesh.pipeline
        with engine.collectively():
            engine.comm_context.finish_copies()
            if keeps_graph():
                given = {key: None if tensor is None else tensor.clone() for key, tensor in given.items()}
            else:
                self._gradients = None
            rescale([tensor for tensor in given.values() if tensor is not None], scale)
            if graph := self._executable.backward:
                totals = gradients.take(backward, self._trainable, plan.reduces)
                given |= {Key(Role.PENDING, n): t if t is not None and t.numel() else None for n, t in totals.items()}
                given = engine.executor.run(graph, Run(given))
            found = {key.name: tensor for key, tensor in given.items() if tensor is not None}
            used = gradients.named(flags >> 1).intersection(self._trainable)
            # A rank that does not hold a parameter has an empty part of its gradient.
            parts = {name: found[name] if name in found else parameters[name].local.new_empty(0) for name in used}  # type: ignore[attr-defined]
            if plan.reduces:
                engine.refresh_plan, delivered = plan, gradients.deliver(backward, parts, {})
            else:
                delivered = gradients.keep(backward, parts)
        return [delivered.get(name) for name in self._trainable]

    def _refusal(self, tangents: Sequence[Tensor | None], backward: Backward) -> str | None:
        """Say what this rank's script asks of backward that it is too late to do, if anything."""
        for index, field in enumerate(self._fields):
            if index != self._loss and tangents[index] is not None:
                return (
                    f"the loss uses the output {field!r}, but a pipeline has run backward for the model's own loss "
                    f"only. Compute the whole loss in autopar.compile(..., loss_fn=...)."
                )
        for name in sorted(backward.seen_here):
            asks = "torch.autograd.grad asks for" if name in backward.returned else "a hook waits for"
            return (
                f"{asks} that rank's own gradient of {name}, but a pipeline only has the sum over all ranks' batches. "
                f"Read or edit `.grad` after backward, or leave pipeline out."
            )
        for change in self._capture.changes_in_backward():
            return f"a pipeline has run backward inside forward. {stale_backward(change)}"
        return self._watched.refusal() if self._watched else None
