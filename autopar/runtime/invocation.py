"""Joins to autograd a call whose backward graph runs when the script asks for it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..capture import Capture, Frame
from ..capture.eager.opaque import add_terms
from ..capture.guarded import stale_backward
from ..errors import UsageError
from ..ir import Axis, Role
from ..ir.redistribution import ESCAPES, of_batch
from ..ir.values import Key
from ..torch_compat.autograd import keeps_graph, passed_over
from ..torch_compat.tensors import version_of
from .agreement import Executable
from .bridge import announce, refuse_second_backward
from .executor import Run
from .gradients import Backward
from .meeting import Meeting, sizes_of_others
from .outputs import Outputs, Tangents, observing
from .randomness import own_randomness
from .recomputed import RecomputedWeights
from .regions import Observers
from .rendezvous import Rendezvous, gather_as_planned
from .replay import Replay, refuse_second_derivatives
from .withheld import assemble

if TYPE_CHECKING:
    from .engine import Engine


class Invocation:
    """One call of a model, and what its forward leaves for its backward.

    Backward drops the frame and the saved values: a script may keep the loss, and so this object.
    """

    def __init__(self, engine: Engine, meeting: Meeting, syncs: bool, met: bool) -> None:
        """`syncs` says that the call is made outside `no_sync`; `met`, that it met the other ranks before it began."""
        (batch,) = meeting.batches
        self._engine, self._capture, self._order = engine, batch.capture, meeting.order
        self._syncs, self._met, self._by_layer = syncs, met, meeting.by_layer
        (self._planned,), self._number = meeting.planned, engine.validator.calls
        self._sizes = meeting.sizes_at(0)
        others = [member.sizes for group in meeting.members for member in group]
        plan, comm_context = meeting.executables[0].plan, engine.comm_context
        assert plan.trace
        own = plan.trace.with_shares(batch.sizes, comm_context.mesh.coordinate(comm_context.rank, Axis.CONTEXT))
        sizes = own | sizes_of_others(others, plan.member)
        self._frame: Frame | None = Frame(batch.call, sizes)
        #: The weights that opaque modules have frozen.
        self.frozen = self._frame.frozen
        self._saved: dict[Key, Any] | None = None
        self._versions: list[int] = []
        self._leaves: dict[Key, Tensor] | None = None  # what backward returns gradients for, until they are attached
        self._expected: list[Key] = []  # their keys
        self._outputs: list[Tensor] = []
        self._replay: Replay | None = None
        self._weight_versions: list[int] = []  # of all weights, since a replay reads them all
        self._recomputed, self._shortcuts = RecomputedWeights({}), frozenset[int]()

    def forward(self, meeting: Meeting) -> None:
        """Run the forward graph."""
        (executable,) = meeting.executables
        capture, frame, parameters = self._capture, self._frame, self._engine.weights.parameters
        assert frame
        operands = capture.operands(frame.call, frame.sizes)
        frame.results = {opaque: [] for opaque, _ in capture.kinship.passed_on.values()}
        frame.keep_write = functools.partial(self._engine.weights.keep_write, executable.read_by_graphs)
        frame.run_layer = self._engine.layers.run
        if executable.backward:
            self._replay = Replay(capture, frame.call, operands)
        with own_randomness(self._engine.comm_context) if meeting.draws else contextlib.nullcontext():
            results = self._run(executable, executable.forward, Run(dict(operands), frame))
        results |= {Key(Role.OUTPUT, str(index)): torch.empty(0, device="cpu") for index in capture.trace.withheld}
        self._outputs = [results.pop(Key(Role.OUTPUT, str(index))) for index in range(len(capture.differentiable))]
        if self._replay:
            self._replay.finish()
            keys = self._engine.weights.gradient_keys
            self._weight_versions = self._engine.weights.versions(list(parameters))
            self._leaves = {keys[name]: p for name, p in parameters.items() if p.requires_grad}
            self._leaves |= {Key(Role.INPUT_GRADIENT, str(key)): operands[key] for key in executable.differentiable}
            self._saved = {key: results[key] if key in results else operands[key] for key in executable.saved}
            self._expected, self._versions = list(self._leaves), self._current_versions(executable)
            assert executable.plan.trace
            self._shortcuts, reread = executable.plan.trace.shortcuts, sorted(executable.plan.trace.reread)
            if plain := [name for name in reread if type(parameters[name]) is nn.Parameter]:
                self._recomputed = RecomputedWeights({name: parameters[name] for name in plain})

    def output(self) -> Any:
        """Return what the script gets, joined to autograd."""
        capture, frame = self._capture, self._frame
        assert frame
        outputs, leaves, self._outputs, self._leaves = self._outputs, self._leaves, [], None
        escaped = [tensor for escape in frame.escapes for tensor in escape.tensors]
        if leaves is not None:
            flags = capture.differentiable + [True] * len(escaped)
            kinship = capture.kinship.as_run(frame.results) if frame.results else capture.kinship
            frame.results = {call: frame.results[call] for call, _ in kinship.eager.values()}  # the rest may be freed
            kinship = kinship.with_escapes(len(outputs), escaped) if escaped else kinship
            both = Outputs(kinship, self._backward).attach(outputs + escaped, flags, list(leaves.values()), frame.sizes)
            outputs, escaped = both[: len(outputs)], both[len(outputs) :]
        else:
            outputs = [outputs[capture.kinship.repeats.get(index, index)] for index in range(len(outputs))]
        for escape in frame.escapes:
            escape.hand_over(escaped[: len(escape.tensors)])
            escaped = escaped[len(escape.tensors) :]
        output, frame.output = frame.output, None
        if capture.output is None:
            return output
        return assemble(dict(enumerate(outputs)), capture, frame.sizes, self._engine.comm_context.device)

    def _run(self, executable: Executable, graph: Any, run: Run) -> dict[Key, Any]:
        engine = self._engine
        if self._by_layer:
            gather = functools.partial(gather_as_planned, executable.plan, engine.weights, engine.comm_context)
            run.rendezvous = Rendezvous(list(engine.weights.parameters), engine.control, gather)
        return engine.executor.run(graph, run)

    def _executable(self, capture: Capture | None = None) -> Executable:
        return self._engine.agreement.executable(capture or self._planned, self._order, True, False)

    @property
    def _is_collective(self) -> bool:
        """Whether other ranks wait for this call's backward."""
        return self._syncs or self._engine.always_reduces or self._engine.always_meets

    def _meet_the_group(self, run: Run, seen: Collection[str] = ()) -> None:
        """Collective: learn which tangents the team has. `seen` are the gradients that the script will see."""
        if (group := self._engine.group) is None:
            return
        frame, executable, refusal = run.frame, self._executable(), None
        trace = executable.plan.trace
        assert frame and trace
        mesh = self._engine.comm_context.mesh
        for index in trace.unobservable.intersection(run.observers or ()):
            refusal = (
                f"a hook, retain_grad or torch.autograd.grad waits for the gradient of the output "
                f"{trace.field_name(index)!r}, which is spread over {mesh.team_name}. Leave that out, or "
                f"{mesh.team_field}."
            )
        for name in sorted(seen)[:1]:
            refusal = (
                f"a hook or torch.autograd.grad waits for that rank's own gradient of {name}, but {mesh.team_name} "
                f"computes its gradients together. Read or edit `.grad` after backward, or leave {mesh.team_field} out."
            )
        given = [key.name for key, tensor in run.given.items() if key.role is Role.TANGENT and tensor is not None]
        given += [ESCAPES] * any(tangent is not None for escape in frame.escapes for tangent in escape.tangents)
        with self._engine.collectively():
            names = {*given, *(of_batch(name, executable.plan.member) for name in given)}
            fed = sum(
                1 << layer for layer, tangents in executable.feeding.items() if tangents is None or tangents & names
            )
            run.tangents, run.fed = group.agree_on_tangents(self._number, given, fed, refusal)

    def _current_versions(self, executable: Executable) -> list[int]:
        saved = (self._saved or {}).items()
        tensors = [t for key, t in saved if isinstance(t, Tensor) and key not in executable.written]
        weights = self._engine.weights.versions(executable.read_in_backward)
        return [version_of(tensor) for tensor in tensors if not tensor.is_inference()] + weights

    def _refuse_edits(self, executable: Executable) -> None:
        if self._current_versions(executable) != self._versions:
            raise UsageError(
                "A weight, buffer, input or output that backward needs was modified in place after forward. "
                "Run backward before the optimizer's step, and edit copies of outputs."
            )
        self._recomputed.refuse_edits(self._engine.weights.parameters, self._engine.comm_context.streams)

    def _backward(self, tangents: Tangents, observers: Observers, probes: bool) -> Tangents:
        engine, frame = self._engine, self._frame
        if frame is None:
            with engine.collectively(self._is_collective):
                refuse_second_backward()
        if torch.is_grad_enabled():
            with engine.collectively(engine.always_meets):
                return self._differentiably(tangents, observers)
        if changes := self._capture.changes_in_backward():
            with engine.collectively(self._is_collective):
                self._trace_backward_again(frame, stale_backward(changes[0]))
        capture = self._capture
        given = [index for index in range(len(capture.differentiable)) if tangents[index] is not None]
        engine.validator.note_tangents(capture, given)
        if self._shortcuts.intersection([*given, *observers]) and not engine.captures.settings.wide_tangents:
            engine.captures.change("the script uses the gradient of a wide output", wide_tangents=True)
        run, frame.probing = Run(dict(self._saved or {}), frame, observers=observers), probes
        frame.late = {}
        _give_tangents(capture, frame, run.given, tangents)
        with observing(_made_eagerly(capture, frame) if observers else {}, observers):
            return self._probe(run) if probes else self._differentiate(run)

    def _differentiably(self, tangents: Tangents, observers: Observers) -> Tangents:
        """Run a backward with `create_graph=True`. It returns this rank's own gradients, and accumulates none."""
        engine, (skipped, returned) = self._engine, passed_over()
        parameters, trainable = engine.weights.parameters, self._trainable()
        if engine.group:
            refuse_second_derivatives(f"the model's layers are split among {engine.comm_context.mesh.team_name}")
        if observers:
            refuse_second_derivatives("a gradient of an output is hooked or asked for, and other outputs come from it")
        if any(id(parameters[name]) not in skipped for name in trainable):
            refuse_second_derivatives("it would leave a graph in the weights' .grad, as torch.autograd.grad does not")
        if engine.weights.versions(list(parameters)) != self._weight_versions:
            refuse_second_derivatives("a weight was modified after forward")
        join = functools.partial(engine.gradients.join, trainable, self._syncs, self._syncs or engine.always_reduces)
        aliases = dict(zip(trainable, announce([parameters[name] for name in trainable], join)))
        wanted = [
            key for key in self._expected if key.role is not Role.GRADIENT or id(parameters[key.name]) in returned
        ]
        assert self._replay
        found = self._replay.gradients(parameters | aliases, wanted, tangents)
        return [found.get(key) for key in self._expected]

    def _trainable(self) -> list[str]:
        return [key.name for key in self._expected if key.role is Role.GRADIENT]

    def _trace_backward_again(self, frame: Frame, refusal: str) -> None:
        """Trace the call's backward again, for the script's present state."""
        if self._engine.group:  # the other members would have to trace it again too
            raise UsageError(refusal)
        self._refuse_edits(self._executable())
        capture = self._engine.captures.for_backward(self._capture, frame.call)
        executable, operands = self._executable(capture), capture.operands(frame.call, frame.sizes)
        fresh = {key: value for key, value in operands.items() if key.role in (Role.CONSTANT, Role.SIZE)}
        available = (self._saved or {}) | fresh
        if capture.sizes(frame.call) is None or not available.keys() >= set(executable.saved):
            raise UsageError(refusal)
        self._capture = self._planned = capture
        self._saved = {key: available[key] for key in executable.saved}
        self._versions = self._current_versions(executable)

    def _probe(self, run: Run) -> Tangents:
        """Run backward only for what its observers see. It reduces nothing, and is collective only if forward was."""
        engine = self._engine
        self._meet_the_group(run)
        with engine.collectively(engine.always_meets):
            executable = self._executable()
            self._refuse_edits(executable)
            if engine.gathers:
                engine.control.check_equal("the gradient of an output", {"collectives": executable.sequence}).result()
            run.unreduced, run.own = engine.weights.parameters, None
            self._run(executable, executable.backward, run)
        return ()

    def _differentiate(self, run: Run) -> Tangents:
        engine, capture, gradients = self._engine, self._capture, self._engine.gradients
        trainable = self._trainable()
        engine.join.before_backward(self, self._syncs)
        backward = gradients.join(trainable, self._syncs, self._syncs or engine.always_reduces)
        reduces = backward.reduces  # one call outside `no_sync` makes DDP average the whole backward
        engine.shows_own = not reduces
        self._meet_the_group(run, backward.seen_here)
        with engine.collectively(reduces or engine.always_meets):
            order = self._order
            if reduces and not engine.gathers and engine.comm_context.mesh.world_size > 1:
                order = engine.agreement.settle("backward", self._planned)
            accumulates = bool(gradients.unreduced()) or not reduces
            executable = engine.agreement.executable(self._planned, order, reduces, accumulates)
            self._refuse_edits(executable)
            if not keeps_graph():
                self._saved = self._frame = self._replay = None
            if accumulates:
                totals = gradients.take(backward, trainable, reduces)
                run.given |= {Key(Role.PENDING, name): total for name, total in totals.items()}
            if reduces:
                results, delivered = self._run_and_reduce(executable, run, backward, trainable)
                if engine.buffers and not self._met and not capture.training and backward.accumulating:
                    engine.trains_in_eval = True
                    engine.buffers.verify(engine.control.check_equal("backward", flags=engine.buffers.flags()).result())
            else:
                results = self._run(executable, executable.backward, run)
                totals = {name: results[Key(Role.PENDING, name)] for name in trainable}
                totals |= {name: add_terms(totals[name], term) for name, term in self._late(run).items()}
                delivered = gradients.keep(backward, totals)
        return [delivered.get(key.name) if key.role is Role.GRADIENT else results[key] for key in self._expected]

    def _run_and_reduce(
        self, executable: Executable, run: Run, backward: Backward, trainable: list[str]
    ) -> tuple[dict[Key, Any], dict[str, Tensor]]:
        """Run a backward that reduces, and return its results and the gradients for autograd.

        The header travels while the first region runs.
        """
        engine, control, gradients = self._engine, self._engine.control, self._engine.gradients
        parameters = engine.weights.parameters
        facts = {"collectives": executable.sequence, "training": self._capture.training, **engine.progress()}
        engine.stepped = False
        header = control.check_equal("backward", facts, gradients.flags(backward.seen_here))

        def agree() -> None:
            run.unreduced = gradients.agreed(backward, header.result())
            for name in sorted(executable.transformed.intersection(run.unreduced)):
                raise UsageError(
                    f"The script sees this rank's gradient of {name}, through a hook or torch.autograd.grad, and a "
                    f"pass in Strategy(passes=...) changes that gradient as it is reduced. Do both in the hook."
                )

        run.before_communicating = agree
        engine.latest = engine.refresh_plan = executable.plan
        engine.latest_sizes = self._sizes
        results = self._run(executable, executable.backward, run)
        run.before_communicating = None  # one rank never calls it, and it refers to the run
        late, own = self._late(run), run.own or {}
        own |= {name: add_terms(own.get(name), late.pop(name)) for name in late.keys() & set(run.unreduced)}
        # A parameter that no rank used keeps `grad` None.
        unused = set(trainable) if engine.group and engine.group.follows else run.unused
        flags = gradients.flags([name for name in trainable if name not in unused or name in late])
        flags |= gradients.flags(late) << len(parameters)
        flags = control.check_equal("the end of a call's backward", flags=flags).result()
        used = gradients.named(flags)
        keys = engine.weights.gradient_keys
        parts = {name: results[keys[name]] for name in trainable if name in used}
        for name in sorted(gradients.named(flags >> len(parameters))):
            parts[name] = gradients.add_late(name, parts[name], late.pop(name, None))
        parts = {name: part for name, part in parts.items() if part is not None}
        return results, gradients.deliver(backward, parts, own)

    def _late(self, run: Run) -> dict[str, Tensor]:
        """Take the terms of gradients that the graph has not carried."""
        assert run.frame
        late, run.frame.late = run.frame.late, {}
        return {name: term.to(self._engine.weights.parameters[name].dtype) for name, term in late.items()}


def _give_tangents(capture: Capture, frame: Frame, given: dict[Key, Any], tangents: Sequence[Any]) -> None:
    count = len(capture.differentiable)
    for index, tangent in enumerate(tangents[:count]):
        given[Key(Role.TANGENT, str(index))] = None if tangent is None else tangent.contiguous()
    for escape in frame.escapes:
        escape.tangents = tangents[count : count + len(escape.tensors)]
        count += len(escape.tensors)


def _made_eagerly(capture: Capture, frame: Frame) -> dict[int, Tensor]:
    """For the outputs that an opaque module made, the tensors in its own autograd graph."""
    escaped = (tensor for escape in frame.escapes for tensor in escape.tensors)
    returned = {index: frame.results[call][place] for index, (call, place) in capture.kinship.eager.items()}
    return returned | dict(enumerate(escaped, len(capture.differentiable)))
