"""One attempt at tracing forward and backward under fake tensors."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from ..errors import CaptureError, Error
from ..ir.values import Key, Role, describe
from ..torch_compat.tensors import version_of
from ..torch_compat.tracing import pretend_compiling
from .attention import SimplerMasks
from .call import Call
from .fakes import Fakes
from .fields import field_names, find_loss
from .marks import Marks
from .opaque import refuse_training_inside, writes_weight
from .origins import Origins
from .precision import computing_in
from .snapshot import Change, Snapshot
from .state import Source, substituted
from .structure import Constant, Structure, first_positions, flatten, is_sealed, leaves, unflatten
from .subject import Subject
from .untraceable import Untraceable, line_in
from .watcher import Watcher


@dataclass
class Traced:
    module: fx.GraphModule
    output: Structure | None  # None if the root is opaque
    differentiable: list[bool]  # for each output
    opaque: list[Callable[..., Any]]
    read_outside: set[Source]
    keys: list[Key]  # for each result
    initialised: list[Change]  # undone, like everything else


class Tracer:
    """Raises `Untraceable` if more modules must be opaque. The model is left as it was either way."""

    def __init__(self, subject: Subject, call: Call, fakes: Fakes, opaque: set[str], volatile: set[Source]) -> None:
        self.subject, self.call, self.fakes, self.opaque = subject, call, fakes, opaque
        self.marks = Marks(subject, fakes, volatile)
        self.watcher = Watcher(subject, opaque, self.marks)
        self.output: Structure | None = None
        self.differentiable: list[bool] = []
        self.keys: list[Key] = []
        self.fields: list[tuple[str, ...]] = []
        # A pipeline's ranks know each other's calls by their shapes alone.
        self.repeats = None if subject.settings.pipelined else first_positions(call.tensors)
        self.inputs = [fakes.inputs[index] for index in self.repeats] if self.repeats else fakes.inputs

    def trace(self) -> Traced:
        subject, fakes, watcher = self.subject, self.fakes, self.watcher
        values = [(slot, fakes.weights[name]) for name, slots in subject.slots.items() for slot in slots]
        values += [(subject.state[name], fake) for name, fake in fakes.state.items()]
        with contextlib.ExitStack() as stack:
            stack.callback(watcher.randomness.restore)
            stack.enter_context(substituted(values))
            snapshot = Snapshot(subject.modules, subject.skip, subject.settings.loss_fn)
            stack.callback(snapshot.restore)
            stack.enter_context(watcher.intercepting())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.callback(torch.clear_autocast_cache)
            try:
                with (
                    fakes.active(),
                    pretend_compiling(),
                    torch.inference_mode(False),
                    torch.set_grad_enabled(self.call.mode.grad),
                ):
                    module = make_fx(lambda _: self._joint())(list(fakes.operands.values()))
            except Error:
                raise
            except Exception as error:
                why = "reads the values of a tensor" if _is_data_dependent(error) else f"raises {type(error).__name__}"
                line = line_in(traceback.extract_tb(error.__traceback__))
                culprits = watcher.alike(watcher.origins.current.path)
                raise Untraceable(culprits, f"{why} while it is traced", line) from error
            finally:
                watcher.watching = False
            changes = list(snapshot.changes())
            if not all(change.initialises for change in changes):
                raise watcher.blame(changes)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), fakes.operands):
            node.meta["value"] = value
        return Traced(
            module, self.output, self.differentiable, self.marks.calls, self.marks.read_outside, self.keys, changes
        )

    def _joint(self) -> list[Any]:
        """Results carry their keys in `self.keys`; tangents start as marked `empty` nodes."""
        subject, fakes, watcher = self.subject, self.fakes, self.watcher
        graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        watcher.origins = Origins(graph, subject.layers)
        memory = {name: fake.untyped_storage() for name, fake in (fakes.weights | fakes.state).items()}
        outputs: list[Tensor] = []
        if "" in self.opaque:
            watcher.origins.new_block("model")
            self.marks.root()
        else:
            args, kwargs = unflatten(self.inputs, self.call.structure)
            watcher.watching = True
            with SimplerMasks(fakes), computing_in(subject.compute_dtype):
                output = subject.run(*args, **kwargs)
            watcher.watching = False
            watcher.check_host_randomness()
            outputs, self.output = flatten(output)
            self.fields = field_names(output, outputs)
            self._check_root(args, kwargs, memory)

        results = {Key(Role.OUTPUT, str(index)): tensor for index, tensor in enumerate(outputs)}
        self.differentiable = [tensor.requires_grad for tensor in outputs]
        inputs = {value: t for value, t in fakes.operands.items() if isinstance(t, Tensor) and t.requires_grad}
        roots = {key.name: tensor for key, tensor in results.items() if tensor.requires_grad}
        if subject.settings.pipelined:
            roots = {str(index): outputs[index] for index in find_loss(outputs, self.fields)}
        contexts = [context for context in self.marks.contexts if context.requires_grad]
        if self.call.mode.grad and inputs and (roots or contexts):
            watcher.origins.start_backward([*roots.values(), *contexts])
            tangents = [_tangent(graph, name, root) for name, root in roots.items()]
            with torch.autocast(subject.device.type, enabled=False):
                gradients = torch.autograd.grad(
                    [*roots.values(), *contexts],
                    list(inputs.values()),
                    [*tangents, *map(torch.zeros_like, contexts)],
                    allow_unused=True,
                )
            for value, gradient in zip(inputs, gradients):
                if gradient is not None and value.role is Role.WEIGHT:
                    results[Key(Role.GRADIENT, value.name)] = gradient.to_dense()
                elif gradient is not None:
                    results[Key(Role.INPUT_GRADIENT, str(value.key))] = gradient.to_dense()
        watcher.origins.switch(watcher.origins.current)
        self.keys = list(results)
        return list(results.values())

    def _check_root(self, args: Any, kwargs: Any, memory: dict[str, Any]) -> None:
        fakes, line = self.fakes, self.subject.first_line("")
        tensors, structure = flatten((args, kwargs))
        if structure != self.call.structure or any(a is not b or version_of(a) for a, b in zip(tensors, self.inputs)):
            raise Untraceable([""], "changes its arguments", line)
        if self.call.mode.grad:
            refuse_training_inside("the model", list(fakes.weights.values()), self.call.trainable)
        assert self.output is not None
        if any(isinstance(leaf, Constant) and is_sealed(leaf.value) for leaf in leaves(self.output)):
            raise Untraceable([""], "returns an object that cannot be taken apart", line)
        for name, fake in (fakes.weights | fakes.state).items():
            if fake.untyped_storage() is not memory[name]:  # assigned through `.data`, which no graph records
                if name in fakes.weights:
                    raise CaptureError(writes_weight(name))
                raise Untraceable([name.rpartition(".")[0]], f"assigns to {name}.data", line)


def _tangent(graph: fx.Graph, name: str, output: Tensor) -> Tensor:
    tangent = torch.empty(output.shape, dtype=output.dtype, device=output.device)
    next(iter(reversed(graph.nodes))).meta["value"] = describe(Role.TANGENT, name, tangent)
    return tangent


def _is_data_dependent(error: Exception) -> bool:
    return any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape"))
