"""Follows the user's training loop: a call of the model, its backward, and the optimizer's step."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..capture import Call, Capture, Captures, Frame
from ..capture.guarded import stale_backward
from ..capture.state import tensor_slots
from ..capture.structure import unflatten
from ..errors import UsageError
from ..ir import Axis, Plan, Role, calls, collective_of, ops
from ..ir.order import Order
from ..ir.values import Key
from ..torch_compat.autograd import keeps_graph
from ..torch_compat.tensors import version_of
from .agreement import Agreement, Executable, Planner
from .buffers import Buffers
from .comm_context import CommContext
from .executor import Executor, Run
from .gradients import Backward, Gradients
from .outputs import Outputs, Tangents, observing
from .regions import Observers
from .sharded import shard_state
from .steps import Steps
from .weights import Weights


@dataclass
class _Invocation:
    """What one call's forward leaves for its backward."""

    capture: Capture
    order: Order
    syncs: bool  # it was made outside `no_sync`
    met: bool  # the other ranks, before it began
    frame: Frame | None  # like `saved`, dropped by backward: a script may keep the loss, and so this object
    saved: dict[Key, Any] | None
    versions: list[int]
    leaves: list[Key]  # the gradients that autograd expects


class Engine:
    """Runs one compiled model on this rank. Making it is collective."""

    def __init__(
        self, captures: Captures, planner: Planner, comm_context: CommContext, weights: Weights, placed: Plan
    ) -> None:
        self.captures, self.planner, self.comm_context, self.weights = captures, planner, comm_context, weights
        self.strategy, self.control, self.model = placed.strategy, comm_context.control, captures.settings.model
        #: The plan that placed the parameters, and that of the latest call.
        self.placed, self.latest = placed, placed
        self.executor = Executor(comm_context, weights, self.strategy.backend)
        self.gradients = Gradients(weights.parameters, comm_context, rounds=self.strategy.reduce_dtype is not None)
        slots, sync = tensor_slots(dict(self.model.named_modules())), self._program(placed).sync_buffers
        self.buffers = Buffers(placed.buffers, slots, comm_context, functools.partial(_broadcast, self.executor, sync))
        self.agreement = Agreement(planner, self.control)
        self.steps = Steps()
        self.syncing = True
        self.unsharded = False
        self._stepped = False  # since the last backward that reduced
        self._refresh_plan = placed  # the latest that all ranks are known to share
        self._gathers = self.strategy.zero == 3 and comm_context.mesh.shard > 1
        self._always_reduces = self.strategy.zero >= 2 and comm_context.mesh.shard > 1
        self._shows_own = False  # the last backward left this rank's own gradients in `.grad`
        self._synced = True  # the last training call was outside `no_sync`
        self._trains_in_eval = False  # a backward has followed a call in evaluation mode

        self.connect(placed)
        if self.buffers:
            self.buffers.sync()
        for register, method in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            weakref.finalize(self, register(_weakly(method)).remove)

    def connect(self, plan: Plan) -> None:
        """Set up the streams that a plan's collectives use. Collective, if any is not set up yet."""
        for graph in plan.graphs():
            for node in calls(graph, ops.start):
                collective = collective_of(node)
                for step in collective.steps:
                    self.comm_context.prepare(collective.stream, step.axis, step.members)

    def _program(self, plan: Plan) -> Any:
        return plan.programs[self.comm_context.mesh.coordinate(self.comm_context.rank, Axis.PIPELINE)]

    @contextlib.contextmanager
    def collectively(self, others_wait: bool = True) -> Iterator[None]:
        """Tell the other ranks of an error in here, since they would wait for this one."""
        try:
            yield
        except BaseException as error:
            if others_wait:
                self.control.fail(error)
            raise

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call.of(args, kwargs, self.weights.parameters, self.comm_context.device.type)
        syncs = self.syncing or self.comm_context.mesh.world_size == 1
        reduces = syncs or self._always_reduces
        trains = call.mode.grad and (self.model.training or self._trains_in_eval)
        meets = self._gathers or (trains and self._synced and bool(self.buffers))
        with self.collectively(meets):
            self.control.check()
            self.weights.edits.refuse_ties()
            capture, sizes = self.captures.get(call)
            self.planner.admit(capture, sizes)
            if self._shows_own:
                self.weights.refuse_own_edits()
            self.refresh()
            order = self._forward_order(call, capture)
            executable = self.agreement.executable(capture, order, reduces, not reduces)
            if meets and self.buffers:
                header = self.control.check_equal("forward", flags=self.buffers.flags(executable.touches_buffers))
                self.buffers.follow(header.result())
            else:
                self.buffers.follow_alone()
            self.latest, frame, operands = executable.plan, Frame(call, sizes), capture.operands(call, sizes)
            frame.results = {opaque: [] for opaque, _ in capture.kinship.eager.values()}
            try:
                results = self.executor.run(executable.forward, Run(dict(operands), frame))
            except Exception:
                self.captures.failed(capture)
                raise
            self.captures.succeeded(capture)
            self._synced = syncs if trains else self._synced
            self.buffers.after_forward(syncs and call.mode.grad, sends_ahead=trains and not self._gathers)

        outputs = [results.pop(Key(Role.OUTPUT, str(index))) for index in range(len(capture.differentiable))]
        escaped = [tensor for escape in frame.escapes for tensor in escape.tensors]
        if executable.backward:
            leaves = self._leaves(executable, operands)
            saved = {key: results[key] if key in results else operands[key] for key in executable.saved}
            versions = self._versions(executable, saved)
            invocation = _Invocation(capture, order, syncs, meets or trains, frame, saved, versions, list(leaves))
            flags = capture.differentiable + [True] * len(escaped)
            kinship = capture.kinship.ordered_by(frame.results) if frame.results else capture.kinship
            kinship = kinship.with_escapes(len(outputs), escaped) if escaped else kinship
            returned = Outputs(kinship, functools.partial(self._backward, invocation))
            both = returned.attach(outputs + escaped, flags, list(leaves.values()), sizes)
            outputs, escaped = both[: len(outputs)], both[len(outputs) :]
        else:
            outputs = [outputs[capture.kinship.repeats.get(index, index)] for index in range(len(outputs))]
        for escape in frame.escapes:
            escape.hand_over(escaped[: len(escape.tensors)])
            escaped = escaped[len(escape.tensors) :]
        output, frame.output = frame.output, None
        return output if capture.output is None else unflatten(outputs, capture.output, sizes)

    def _forward_order(self, call: Call, capture: Capture) -> Order:
        if not self._gathers:
            return self.agreement.order_for(capture)
        facts = {"gradients enabled": call.mode.grad, "training": self.model.training, **self._progress()}
        return self.agreement.negotiate("forward", capture, facts, self.connect, self.weights.edits)

    def _leaves(self, executable: Executable, operands: Mapping[Key, Any]) -> dict[Key, Tensor]:
        """The tensors that backward returns gradients for: trainable weights and differentiable operands."""
        weights = {Key(Role.GRADIENT, name): p for name, p in self.weights.parameters.items() if p.requires_grad}
        return {**weights, **{Key(Role.INPUT_GRADIENT, str(key)): operands[key] for key in executable.differentiable}}

    def _progress(self) -> dict[str, bool]:
        """The fact for ranks to compare in a header: whether the optimizer has stepped.

        A rank that skips a step would otherwise train on with other weights than the rest.
        """
        return {"whether optimizer.step() ran since the last backward": self._stepped}

    def _versions(self, executable: Executable, saved: dict[Key, Any]) -> list[int]:
        tensors = [t for key, t in saved.items() if isinstance(t, Tensor) and key not in executable.written]
        return [version_of(t) for t in tensors if not t.is_inference()] + self.weights.versions(
            executable.read_in_backward
        )

    def _backward(self, invocation: _Invocation, tangents: Tangents, observers: Observers, probes: bool) -> Tangents:
        capture, given, frame = invocation.capture, invocation.saved, invocation.frame
        if given is None or frame is None:
            with self.collectively(invocation.syncs or self._always_reduces):
                raise RuntimeError(
                    "Trying to backward through the graph a second time, after its saved values were freed. "
                    "Pass retain_graph=True to the first backward."
                )
        if changes := capture.changes_in_backward():
            with self.collectively(invocation.syncs or self._always_reduces):
                capture, given = self._trace_backward_again(invocation, frame, given, stale_backward(changes[0]))
        run, frame.probing = Run(dict(given), frame, observers=observers), probes
        del given
        self._give_tangents(capture, frame, run.given, tangents)
        with observing(_made_eagerly(capture, frame) if observers else {}, observers):
            return self._probe(invocation, run) if probes else self._differentiate(invocation, run)

    def _trace_backward_again(
        self, invocation: _Invocation, frame: Frame, saved: dict[Key, Any], refusal: str
    ) -> tuple[Capture, dict[Key, Any]]:
        """Trace a call's backward again for the script's present state. Returns the capture and its saved values."""
        self._refuse_edits(invocation, self.agreement.executable(invocation.capture, invocation.order, True, False))
        capture = self.captures.for_backward(invocation.capture, frame.call)
        executable = self.agreement.executable(capture, invocation.order, True, False)
        operands = capture.operands(frame.call, frame.sizes)
        available = saved | {key: value for key, value in operands.items() if key.role in (Role.CONSTANT, Role.SIZE)}
        if capture.sizes(frame.call) is None or not available.keys() >= set(executable.saved):
            raise UsageError(refusal)
        invocation.capture, invocation.saved = capture, {key: available[key] for key in executable.saved}
        invocation.versions = self._versions(executable, invocation.saved)
        return capture, invocation.saved

    def _probe(self, invocation: _Invocation, run: Run) -> Tangents:
        """Run backward only for what its observers see. It reduces nothing, so it is collective only under zero=3."""
        with self.collectively(self._gathers):
            executable = self.agreement.executable(invocation.capture, invocation.order, True, False)
            self._refuse_edits(invocation, executable)
            if self._gathers:
                self.control.check_equal("the gradient of an output", {"collectives": executable.sequence}).result()
            run.unreduced, run.own = self.weights.parameters, None
            self.executor.run(executable.backward, run)
        return ()

    def _refuse_edits(self, invocation: _Invocation, executable: Executable) -> None:
        if self._versions(executable, invocation.saved or {}) != invocation.versions:
            raise UsageError(
                "A weight, buffer, input or output that backward needs was modified in place after forward. "
                "Run backward before the optimizer's step, and edit copies of outputs."
            )

    def _differentiate(self, invocation: _Invocation, run: Run) -> Tangents:
        capture, given = invocation.capture, run.given
        trainable = [key.name for key in invocation.leaves if key.role is Role.GRADIENT]
        backward = self.gradients.join(trainable, invocation.syncs, invocation.syncs or self._always_reduces)
        reduces = backward.reduces  # one call outside `no_sync` makes DDP average the whole backward
        self._shows_own = not reduces
        with self.collectively(reduces):
            order = invocation.order
            if reduces and not self._gathers and self.comm_context.mesh.world_size > 1:
                order = self.agreement.settle("backward", capture, self.connect)
            accumulates = bool(self.gradients.unreduced()) or not reduces
            executable = self.agreement.executable(capture, order, reduces, accumulates)
            self._refuse_edits(invocation, executable)
            if not keeps_graph():
                invocation.saved = invocation.frame = None
            if accumulates:
                totals = self.gradients.take(backward, trainable, reduces)
                given |= {Key(Role.PENDING, name): total for name, total in totals.items()}
            if reduces:
                results, gradients = self._run_and_reduce(capture, executable, run, backward, trainable)
                if self.buffers and not invocation.met and not capture.training and backward.accumulating:
                    self._trains_in_eval = True
                    self.buffers.verify(self.control.check_equal("backward", flags=self.buffers.flags()).result())
            else:
                results = self.executor.run(executable.backward, run)
                totals = {name: results[Key(Role.PENDING, name)] for name in trainable}
                gradients = self.gradients.keep(backward, totals)
        return [gradients.get(key.name) if key.role is Role.GRADIENT else results[key] for key in invocation.leaves]

    def _run_and_reduce(
        self, capture: Capture, executable: Executable, run: Run, backward: Backward, trainable: list[str]
    ) -> tuple[dict[Key, Any], dict[str, Tensor]]:
        """Run a backward that reduces, and return its results and the gradients for autograd.

        The header travels while the first region runs.
        """
        gradients = self.gradients
        facts = {"collectives": executable.sequence, "training": capture.training, **self._progress()}
        self._stepped = False
        header = self.control.check_equal("backward", facts, gradients.flags(backward.seen_here))

        def agree() -> None:
            run.unreduced = gradients.agreed(backward, header.result())
            for name in sorted(executable.transformed.intersection(run.unreduced)):
                raise UsageError(
                    f"The script sees this rank's gradient of {name}, through a hook or torch.autograd.grad, and a "
                    f"pass in Strategy(passes=...) changes that gradient as it is reduced. Do both in the hook."
                )

        run.before_communicating = agree
        self.latest = self._refresh_plan = executable.plan
        results = self.executor.run(executable.backward, run)
        run.before_communicating = None  # one rank never calls it, and it refers to the run
        # A parameter that no rank used keeps `grad` None.
        flags = gradients.flags([name for name in trainable if name not in run.unused])
        used = gradients.named(self.control.check_equal("the end of a call's backward", flags=flags).result())
        parts = {name: results[Key(Role.GRADIENT, name)] for name in trainable if name in used}
        parts = {name: part for name, part in parts.items() if part is not None}
        return results, gradients.deliver(backward, parts, run.own or {})

    @staticmethod
    def _give_tangents(capture: Capture, frame: Frame, given: dict[Key, Any], tangents: Sequence[Any]) -> None:
        count = len(capture.differentiable)
        for index, tangent in enumerate(tangents[:count]):
            given[Key(Role.TANGENT, str(index))] = None if tangent is None else tangent.contiguous()
        for escape in frame.escapes:
            escape.tangents = tangents[count : count + len(escape.tensors)]
            count += len(escape.tensors)

    def refresh(self) -> None:
        """Start refreshing the whole copies of weights that were written. Collective, if there are any."""
        if stale := self.weights.stale():
            with self.collectively():
                self.weights.settle()
                edits = self.weights.edits
                edits.verify(
                    self.control.check_equal(
                        "the refresh of weights", {"written weights": stale}, edits.flags()
                    ).result()
                )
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
            self.comm_context.ledger.stepping = True

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._steps(optimizer):
            self.steps.unfinished.discard(optimizer)
            self.comm_context.ledger.stepping = False
            self._stepped, self._shows_own = True, False
            self.refresh()


def _made_eagerly(capture: Capture, frame: Frame) -> dict[int, Tensor]:
    """For the outputs that an opaque module made, the tensors in its own autograd graph."""
    escaped = (tensor for escape in frame.escapes for tensor in escape.tensors)
    returned = {index: frame.results[call][place] for index, (call, place) in capture.kinship.eager.items()}
    return returned | dict(enumerate(escaped, len(capture.differentiable)))


def _broadcast(executor: Executor, graph: Any, tensors: dict[Key, Any]) -> None:
    executor.run(graph, Run(tensors))


def _weakly(method: Any) -> Any:
    """Wrap a method so as to hold its object weakly: optimizer hooks are global, and must not keep a model alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: bound(*args) if (bound := reference()) else None
