"""Follows the user's training loop: a call of the model, its backward, and the optimizer's step."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..capture import Call, Capture, Captures, Frame
from ..capture.state import tensor_slots
from ..capture.structure import unflatten
from ..errors import UsageError
from ..ir import Axis, Plan, Role, calls, collective_of, ops
from ..ir.order import Order
from ..ir.values import Key
from ..torch_compat.autograd import keeps_graph
from ..torch_compat.tensors import version_of
from .agreement import Agreement, Planner, Prepared
from .bridge import attach
from .buffers import Buffers
from .executor import Executor, Run
from .fabric import Fabric
from .gradients import Gradients
from .sharded import shard_state
from .steps import Steps
from .weights import Weights


@dataclass
class _Invocation:
    """What one call's forward leaves for its backward."""

    capture: Capture
    order: Order
    reduces: bool
    frame: Frame | None  # like `saved`, dropped by backward: a script may keep the loss, and so this object
    saved: dict[Key, Any] | None
    versions: list[int]
    leaves: list[Key]  # the gradients that autograd expects


class Engine:
    """Runs one compiled model on this rank. Making it is collective."""

    def __init__(self, captures: Captures, planner: Planner, fabric: Fabric, weights: Weights, placed: Plan) -> None:
        self.captures, self.planner, self.fabric, self.weights = captures, planner, fabric, weights
        self.strategy, self.watch, self.model = placed.strategy, fabric.watch, captures.settings.model
        #: The plan that placed the parameters, and that of the latest call.
        self.placed, self.latest = placed, placed
        self.executor = Executor(fabric, weights, self.strategy.backend)
        self.gradients = Gradients(weights.parameters, fabric)
        self.buffers = Buffers(placed.buffers, tensor_slots(dict(self.model.named_modules())), fabric.device)
        self.agreement = Agreement(planner, self.watch)
        self.steps = Steps()
        self.syncing = True
        self.unsharded = False
        self._stepped = False  # since the last backward that reduced
        self._refresh_plan = placed  # the latest that all ranks are known to share
        self._gathers = self.strategy.zero == 3 and fabric.mesh.shard > 1

        self.connect(placed)
        self._sync_buffers(0)
        self.gradients.watch_plain_parameters()
        for register, method in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            weakref.finalize(self, register(_weakly(method)).remove)

    def connect(self, plan: Plan) -> None:
        """Collective, the first time: make ready the lanes that a plan's collectives use."""
        for graph in plan.graphs():
            for node in calls(graph, ops.start):
                collective = collective_of(node)
                for step in collective.steps:
                    self.fabric.prepare(collective.stream, step.axis, step.members)

    def _program(self, plan: Plan) -> Any:
        return plan.programs[self.fabric.mesh.coordinate(self.fabric.rank, Axis.PIPELINE)]

    @contextlib.contextmanager
    def collectively(self, others_wait: bool = True) -> Iterator[None]:
        """Tell the other ranks of an error in here, since they would wait for this one."""
        try:
            yield
        except BaseException as error:
            if others_wait:
                self.watch.fail(error)
            raise

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call.of(args, kwargs, self.weights.parameters, self.fabric.device.type)
        reduces = (
            self.syncing or self.fabric.mesh.world_size == 1 or (self.strategy.zero >= 2 and self.fabric.mesh.shard > 1)
        )
        with self.collectively(self._gathers):
            self.watch.check()
            capture, sizes = self.captures.get(call)
            self.planner.admit(capture, sizes)
            self.refresh()
            order = self._forward_order(call, capture)
            prepared = self.agreement.prepared(capture, order, reduces, not reduces)
            self.latest, frame, operands = prepared.plan, Frame(call, sizes), capture.operands(call, sizes)
            self.buffers.touched |= prepared.touches_buffers
            try:
                results = self.executor.run(prepared.forward, Run(dict(operands), frame))
            except Exception:
                self.captures.failed(capture)
                raise
            self.captures.succeeded(capture)

        outputs = [results.pop(Key(Role.OUTPUT, str(index))) for index in range(len(capture.differentiable))]
        escaped = [tensor for escape in frame.escapes for tensor in escape.tensors]
        if prepared.backward:
            leaves = self._leaves(prepared, operands)
            saved = {key: results[key] if key in results else operands[key] for key in prepared.saved}
            versions = self._versions(prepared, saved)
            invocation = _Invocation(capture, order, reduces, frame, saved, versions, list(leaves))
            flags = capture.differentiable + [True] * len(escaped)
            both = attach(outputs + escaped, flags, list(leaves.values()), lambda t: self._backward(invocation, t))
            outputs, escaped = list(both[: len(outputs)]), list(both[len(outputs) :])
        for escape in frame.escapes:
            escape.hand_over(escaped[: len(escape.tensors)])
            escaped = escaped[len(escape.tensors) :]
        output, frame.output = frame.output, None
        return output if capture.output is None else unflatten(outputs, capture.output, sizes)

    def _forward_order(self, call: Call, capture: Capture) -> Order:
        if not self._gathers:
            return self.agreement.order_for(capture)
        facts = {"gradients enabled": call.mode.grad, "training": self.model.training, **self._progress()}
        return self.agreement.negotiate("forward", capture, facts, self.connect)

    def _leaves(self, prepared: Prepared, operands: Mapping[Key, Any]) -> dict[Key, Tensor]:
        """What backward returns gradients for."""
        self.gradients.watch_plain_parameters()
        weights = {Key(Role.GRADIENT, name): p for name, p in self.weights.parameters.items() if p.requires_grad}
        return {**weights, **{Key(Role.INPUT_GRADIENT, str(key)): operands[key] for key in prepared.differentiable}}

    def _progress(self) -> dict[str, bool]:
        """A rank that skips a step would otherwise train on with other weights than the rest."""
        return {"whether optimizer.step() ran since the last backward": self._stepped}

    def _versions(self, prepared: Prepared, saved: dict[Key, Any]) -> list[int]:
        tensors = [t for key, t in saved.items() if isinstance(t, Tensor) and key not in prepared.written]
        return [version_of(t) for t in tensors if not t.is_inference()] + self.weights.versions(
            prepared.read_in_backward
        )

    def _backward(self, invocation: _Invocation, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        capture, reduces, given = invocation.capture, invocation.reduces, invocation.saved
        frame = invocation.frame
        with self.collectively(reduces):
            if given is None or frame is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time, after its saved values were freed. "
                    "Pass retain_graph=True to the first backward."
                )
            order = invocation.order
            if reduces and not self._gathers and self.fabric.mesh.world_size > 1:
                order = self.agreement.settle("backward", capture, self.connect)
            accumulates = bool(self.gradients.unreduced()) or not reduces
            prepared = self.agreement.prepared(capture, order, reduces, accumulates)
            if self._versions(prepared, given) != invocation.versions:
                raise UsageError(
                    "A weight, buffer, input or output that backward needs was modified in place after forward. "
                    "Run backward before the optimizer's step, and edit copies of outputs."
                )
            if keeps_graph():
                given = dict(given)
            else:
                invocation.saved = invocation.frame = None
            self._give_tangents(capture, frame, given, tangents)
            trainable = [key.name for key in invocation.leaves if key.role is Role.GRADIENT]
            if accumulates:
                given |= {Key(Role.PENDING, name): t for name, t in self.gradients.take(trainable, reduces).items()}
            if reduces:
                results, gradients = self._run_and_reduce(capture, prepared, Run(given, frame), trainable)
            else:
                results = self.executor.run(prepared.backward, Run(given, frame))
                gradients = self.gradients.keep({name: results[Key(Role.PENDING, name)] for name in trainable})
        return [gradients.get(key.name) if key.role is Role.GRADIENT else results[key] for key in invocation.leaves]

    def _run_and_reduce(
        self, capture: Capture, prepared: Prepared, run: Run, trainable: list[str]
    ) -> tuple[dict[Key, Any], dict[str, Tensor]]:
        """Backward's results, and the gradients for autograd. The header travels while the first region runs."""
        facts = {"collectives": prepared.sequence, "training": capture.training, **self._progress()}
        self._stepped = False
        run.before_communicating = self.watch.agree("backward", facts).result
        self.latest = self._refresh_plan = prepared.plan
        results = self.executor.run(prepared.backward, run)
        parts = {name: results[Key(Role.GRADIENT, name)] for name in self._finish_backward(trainable, run.unused)}
        return results, self.gradients.deliver({name: part for name, part in parts.items() if part is not None})

    @staticmethod
    def _give_tangents(capture: Capture, frame: Frame, given: dict[Key, Any], tangents: Sequence[Any]) -> None:
        count = len(capture.differentiable)
        for index, tangent in enumerate(tangents[:count]):
            given[Key(Role.TANGENT, str(index))] = None if tangent is None else tangent.contiguous()
        for escape in frame.escapes:
            escape.tangents = tangents[count : count + len(escape.tensors)]
            count += len(escape.tensors)

    def _finish_backward(self, trainable: list[str], unused: set[str]) -> list[str]:
        """Bring buffers into line, and return the parameters that any rank used. The others keep `grad` None."""
        changed = self.buffers.changed()
        flags = int(changed) | sum(2 << index for index, name in enumerate(trainable) if name not in unused)
        flags = self.watch.agree("the end of a call's backward", flags=flags).result()
        if flags & 1:
            self._sync_buffers(self.watch.agree("the sync of buffers", flags=self.buffers.reshaped()).result())
        return [name for index, name in enumerate(trainable) if flags >> index & 2]

    def _sync_buffers(self, reshaped: int) -> None:
        if graph := self._program(self.placed).sync_buffers:
            self.buffers.sync(lambda given: self.executor.run(graph, Run(given)), reshaped)

    def refresh(self) -> None:
        """Start refreshing the whole copies of weights that were written. Collective, if there are any."""
        if stale := self.weights.stale():
            with self.collectively():
                self.weights.settle()
                self.watch.agree("the refresh of weights", {"written weights": stale}).result()
                if graph := self._program(self._refresh_plan).refresh:
                    self.executor.run(graph, Run({}))
                self.weights.mark_refreshed()

    def _steps(self, optimizer: torch.optim.Optimizer) -> set[int]:
        own = {id(parameter) for parameter in self.weights.parameters.values()}
        return own.intersection(id(parameter) for group in optimizer.param_groups for parameter in group["params"])

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if stepping := self._steps(optimizer):
            if self.unsharded:
                raise UsageError("The optimizer cannot step inside autopar.unsharded(model). Leave that block first.")
            self.gradients.refuse_unreduced(stepping)
            shard_state(optimizer)
            self.steps.unfinished.add(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._steps(optimizer):
            self.steps.unfinished.discard(optimizer)
            self._stepped = True
            self.refresh()


def _weakly(method: Any) -> Any:
    """Optimizer hooks are global, and must not keep a model alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: bound(*args) if (bound := reference()) else None
