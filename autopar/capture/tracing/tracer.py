"""One attempt at tracing forward and backward under fake tensors."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ...errors import Error
from ...ir.aten import last_node
from ...ir.values import Key, Role, describe, size_of
from ...torch_compat.dynamo import ignoring_dynamo
from ...torch_compat.tensors import version_of
from ...torch_compat.tracing import record, recorded_graph
from ..call import Call
from ..eager.opaque import refuse_training_inside
from ..guards.places import Change
from ..integers import with_integers
from ..precision import computing_in
from ..state import StateSource, substituted
from ..structure import Computed, Constant, Structure, first_positions, flatten, is_sealed, leaves, unflatten
from ..untraceable import Untraceable, line_in, what_it_does
from .attention import SimplerMasks
from .fakes import Fakes
from .fields import field_names, find_loss, find_withheld
from .kinship import Kinship, mark_sources, opaque_among, relate, repeats_among, retained_among
from .marks import Marks
from .module_tracker import ModuleTracker
from .origins import Origins
from .routing import Routing
from .setters import DataSetters
from .subject import Subject
from .templates import Candidates, Templates


@dataclass
class Traced:
    """The result of a successful attempt, before its graph is normalised."""

    module: fx.GraphModule
    output: Structure | None  # None if the root is opaque
    differentiable: list[bool]  # for each output
    opaque: list[Callable[..., Any]]
    read_outside: set[StateSource]
    keys: list[Key]  # for each result
    initialised: list[Change]  # first-call changes; undone like all others, if they can be


class Tracer:
    """Makes one attempt at tracing a call, with the modules in `opaque` left to run eagerly.

    Raises `Untraceable` if more modules must be opaque. It raises `Unequal` if some of the `candidates` must be
    traced in full. The model is left as it was either way.

    With `compiling`, the user's own code is told that `torch.compiler.is_compiling()`.
    """

    def __init__(
        self,
        subject: Subject,
        call: Call,
        fakes: Fakes,
        opaque: set[str],
        volatile: set[StateSource],
        compiling: bool,
        candidates: Candidates,
    ) -> None:
        self.subject, self.call, self.fakes, self.opaque = subject, call, fakes, opaque
        self.marks = Marks(subject, fakes, volatile)
        self.output: Structure | None = None
        self.differentiable: list[bool] = []
        self.kinship, self.custom_blocks = Kinship(), frozenset[int]()
        self.keys: list[Key] = []
        self.fields: list[tuple[str, ...]] = []
        self.withheld: frozenset[int] = frozenset()
        self.withheld_with_gradient: frozenset[int] = frozenset()
        self.rewrites: list[str] = []
        # A pipeline's ranks know each other's calls by their shapes alone.
        self.repeats = None if subject.settings.pipelined else first_positions(call.tensors)
        self.inputs = [fakes.inputs[index] for index in self.repeats] if self.repeats else fakes.inputs
        self._stand_ins = [(slot, fakes.weights[name]) for name, slots in subject.slots.items() for slot in slots]
        for name, fake in fakes.state.items():
            self._stand_ins += [(subject.state[alias], fake) for alias in subject.names_of(name)]
        self._stand_ins += subject.without_dynamo()
        self.templates = Templates(candidates, opaque, subject.device.type)
        with substituted(self._stand_ins):
            self.tracker = ModuleTracker(subject, opaque, self.marks, self.templates, compiling)

    def trace(self) -> Traced:
        snapshot = self.tracker.snapshot
        with contextlib.ExitStack() as stack:
            stack.enter_context(substituted(self._stand_ins))
            runs = "" not in self.opaque  # otherwise, whatever changes meanwhile is another thread's doing
            if runs:
                stack.callback(snapshot.restore)
                stack.callback(_clear_filled, snapshot.caches)
            module = self._record()
            changes = snapshot.own_changes() if runs else []
            if not all(change.initialises or snapshot.stays(change) for change in changes):
                raise self.tracker.blame(changes)
        for source, what in snapshot.unguardable.items() if runs else ():
            raise Untraceable([source.path], f"reads {what} in {source}", self.subject.first_line(source.path))
        for node, value in zip(module.graph.find_nodes(op="placeholder"), self.fakes.operands):
            node.meta["value"] = value
        return Traced(
            module, self.output, self.differentiable, self.marks.calls, self.marks.read_outside, self.keys, changes
        )

    def _record(self) -> fx.GraphModule:
        tracker = self.tracker

        def joint(_: Any) -> list[Any]:
            with self.templates.attempt(tracker.reads.names_in_backward), tracker.reads.following():
                return self._joint()

        with (
            ignoring_dynamo(),
            tracker.intercepting(),
            torch.autograd.set_multithreading_enabled(False),
            self.fakes.active(),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.call.mode.grad),
        ):
            try:
                module = record(joint, list(self.fakes.operands.values()))
            except Error:
                raise
            except Exception as error:
                why = what_it_does(error)
                line = line_in(traceback.extract_tb(error.__traceback__))
                culprits = tracker.alike(tracker.origins.current.path)
                raise Untraceable(culprits, f"{why} while it is traced", line) from error
            finally:
                torch.clear_autocast_cache()
            if tracker.reads.detour:
                raise tracker.reads.detour
            tracker.check_host_randomness()
        return module

    def _joint(self) -> list[Any]:
        """Run forward and backward under the tracer, and return the outputs and gradients.

        The results' keys go to `self.keys`. Tangents start as marked `empty` nodes.
        """
        subject, fakes, tracker = self.subject, self.fakes, self.tracker
        graph = recorded_graph()
        tracker.origins = Origins(graph, subject.layers, subject.fused)
        memory = {name: fake.untyped_storage() for name, fake in (fakes.weights | fakes.state).items()}
        outputs: list[Tensor] = []
        if "" in self.opaque:
            tracker.origins.new_block("model")
            self.marks.root()
        else:
            numbers = {position: Constant(fakes.symbolic(size)) for position, size in fakes.integers.items()}
            args, kwargs = unflatten(self.inputs, with_integers(self.call.structure, numbers))
            tracker.watching = True
            transcribing = contextlib.nullcontext() if subject.settings.lifted is None else tracker.transcript
            with (
                self.templates,
                DataSetters(tracker),
                Routing(self.templates),
                SimplerMasks(fakes, tracker, self.rewrites),
                computing_in(subject.compute_dtype),
                transcribing,
            ):
                output = subject.run(*args, **kwargs)
            tracker.transcript.add("", output)
            tracker.watching = False
            fakes.attribute_conditions("")
            tracker.check_host_randomness()
            tracker.recorders.check()
            outputs, self.output = flatten(output)
            self.fields = field_names(output, outputs)
            self._check_root(args, kwargs, numbers, memory)
            outputs = tracker.reentrant.detach_strays(outputs)
            if self.call.mode.grad:
                self.withheld = find_withheld(outputs, self.fields, subject.settings, self.call.mode.only_loss)
                self.withheld_with_gradient = frozenset(i for i in self.withheld if outputs[i].requires_grad)
            outputs = [tensor.detach() if index in self.withheld else tensor for index, tensor in enumerate(outputs)]

        # In a pipeline only the loss has a gradient.
        self.kinship = Kinship(repeats_among(outputs)) if subject.settings.pipelined else relate(outputs)
        self.kinship = replace(self.kinship, retained=retained_among(outputs), passed_on=opaque_among(outputs))
        results = {Key(Role.OUTPUT, str(index)): tensor for index, tensor in enumerate(outputs)}
        self.differentiable = [tensor.requires_grad for tensor in outputs]
        inputs = {value: t for value, t in fakes.operands.items() if isinstance(t, Tensor) and t.requires_grad}
        roots = {str(i): t for i, t in enumerate(outputs) if t.requires_grad and not self.kinship.is_derived(i)}
        if subject.settings.pipelined:
            roots = {str(index): outputs[index] for index in find_loss(outputs, self.fields)}
        contexts = [context for context in self.marks.contexts if context.requires_grad]
        starts = [*roots.values(), *contexts]
        if self.call.mode.grad and inputs and starts:
            of_templates = self.templates.start_backward(starts)
            tracker.origins.start_backward([*starts, *of_templates])
            self.custom_blocks = frozenset(tracker.origins.custom_blocks)
            tracker.reentrant.stop_strays(starts)
            mark_sources(outputs, self.kinship, tracker.origins)
            tangents = [_tangent(graph, name, root) for name, root in roots.items()]
            with torch.autocast(subject.device.type, enabled=False):
                gradients = torch.autograd.grad(
                    starts,
                    list(inputs.values()),
                    [*tangents, *map(torch.zeros_like, contexts)],
                    allow_unused=True,
                )
            for value, gradient in zip(inputs, gradients):
                if gradient is not None and value.role is Role.WEIGHT:
                    results[Key(Role.GRADIENT, value.name)] = gradient.to_dense()
                elif gradient is not None:
                    results[Key(Role.INPUT_GRADIENT, str(value.key))] = gradient.to_dense()
        tracker.origins.switch(tracker.origins.current)
        self.keys = list(results)
        return list(results.values())

    def _check_root(self, args: Any, kwargs: Any, numbers: dict[int, Constant], memory: dict[str, Any]) -> None:
        fakes, line = self.fakes, self.subject.first_line("")
        tensors, structure = flatten((args, kwargs))
        given = with_integers(self.call.structure, {p: Computed(size_of(n.value)) for p, n in numbers.items()})
        if structure != given or any(a is not b or version_of(a) for a, b in zip(tensors, self.inputs)):
            raise Untraceable([""], "changes its arguments", line)
        if self.tracker.reentrant.wrote_a_view:
            raise Untraceable([""], "writes to a view that a reentrant checkpoint has returned", line)
        if self.call.mode.grad:
            refuse_training_inside("the model", list(fakes.weights.values()), self.call.trainable)
        assert self.output is not None
        if any(isinstance(leaf, Constant) and is_sealed(leaf.value) for leaf in leaves(self.output)):
            raise Untraceable([""], "returns an object that cannot be taken apart", line)
        for name, fake in (fakes.weights | fakes.state).items():
            if fake.untyped_storage() is not memory[name]:  # assigned through `.data`, which no graph records
                if name in fakes.weights:
                    raise self.subject.blame_write(name, "")
                raise Untraceable([name.rpartition(".")[0]], f"assigns to {name}.data", line)


def _tangent(graph: fx.Graph, name: str, output: Tensor) -> Tensor:
    tangent = torch.empty(output.shape, dtype=output.dtype, device=output.device)
    last_node(graph).meta["value"] = describe(Role.TANGENT, name, tangent)
    return tangent


def _clear_filled(caches: dict[Any, int]) -> None:
    """Empty the caches that a trace has added to, since they may now hold fake tensors."""
    for function, misses in caches.items():
        if function.cache_info().misses != misses:
            function.cache_clear()
