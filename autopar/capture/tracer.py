"""One attempt at tracing forward and backward under fake tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils import checkpoint

from .._torch import pretend_compiling
from ..errors import CaptureError, Error
from ..ir.aten import OPAQUE
from ..ir.values import Key, Role, describe
from .attention import SimplerMasks
from .call import Call, Mode
from .fakes import Fakes
from .fields import field_names, find_loss
from .opaque import OpaqueCall, refuse_training_inside, writes_weight
from .origins import Origins
from .precision import computing_in
from .probe import Unpredictable, probe
from .state import Change, HostRandomness, Snapshot, Source, substituted
from .structure import Constant, Structure, first_positions, flatten, is_sealed, leaves, unflatten
from .subject import Subject, within
from .untraceable import Untraceable, current_line, line_in

_SEEDING = ("seed", "manual_seed", "manual_seed_all", "set_rng_state")


@dataclass
class Traced:
    module: fx.GraphModule
    output: Structure | None  # None if the root is opaque
    differentiable: list[bool]  # for each output
    opaque: list[Callable[..., Any]]
    read_outside: set[Source]
    keys: list[Key]  # for each result
    initialised: list[Change]  # undone, like everything else


class _Placeholder(torch.autograd.Function):
    """Leaves one `autopar::opaque` node in forward, and one in backward."""

    @staticmethod
    def forward(ctx: Any, tracer: Tracer, call: OpaqueCall, like: Any, flags: list[bool], *operands: Tensor) -> Any:
        ctx.tracer, ctx.call, ctx.operands = tracer, call, operands
        context, *results = tracer.mark(call.forward, list(operands), [torch.empty(0), *like()])
        ctx.context = context.detach()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result, flag in zip(results, flags) if not flag))
        return context, *results

    @staticmethod
    def backward(ctx: Any, _: Tensor, *tangents: Tensor | None) -> Any:
        call: OpaqueCall = ctx.call
        like = [t.new_empty(t.shape) for t, flag in zip(ctx.operands, call.differentiable) if flag]
        present = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
        operands = [ctx.context, *ctx.operands[: len(call.slots)], *present.values()]
        gradients = iter(ctx.tracer.mark(functools.partial(call.backward, list(present)), operands, like))
        return None, None, None, None, *(next(gradients) if flag else None for flag in call.differentiable)


class Tracer:
    """Raises `Untraceable` if more modules must be opaque. The model is left as it was either way."""

    def __init__(self, subject: Subject, call: Call, fakes: Fakes, opaque: set[str], volatile: set[Source]) -> None:
        self.subject, self.call, self.fakes, self.opaque, self.volatile = subject, call, fakes, opaque, volatile
        self.paths = {id(module): path for path, module in subject.modules.items()}
        self.hidden = {id(m) for path, m in subject.modules.items() if any(within(path, top) for top in opaque)}
        self.calls: list[Callable[..., Any]] = []
        self.contexts: list[Tensor] = []
        self.read_outside: set[Source] = set()
        self.written_at: dict[Source, str] = {}
        self.randomness = HostRandomness()
        self.origins = Origins(fx.Graph(), ())
        self.watching = False  # whether the code that runs now is the model's, and traced
        self.output: Structure | None = None
        self.differentiable: list[bool] = []
        self.keys: list[Key] = []
        self.fields: list[tuple[str, ...]] = []
        # A pipeline's ranks know each other's calls by their shapes alone.
        self.repeats = None if subject.settings.pipelined else first_positions(call.tensors)
        self.inputs = [fakes.inputs[index] for index in self.repeats] if self.repeats else fakes.inputs

    def trace(self) -> Traced:
        subject, fakes = self.subject, self.fakes
        values = [(slot, fakes.weights[name]) for name, slots in subject.slots.items() for slot in slots]
        values += [(subject.state[name], fake) for name, fake in fakes.state.items()]
        with contextlib.ExitStack() as stack:
            stack.callback(self.randomness.restore)
            stack.enter_context(substituted(values))
            snapshot = Snapshot(subject.modules, subject.skip, subject.settings.loss_fn)
            stack.callback(snapshot.restore)
            stack.enter_context(self._intercepting())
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
                raise Untraceable(self._alike(self.origins.current.path), f"{why} while it is traced", line) from error
            finally:
                self.watching = False
            changes = list(snapshot.changes())
            if not all(change.initialises for change in changes):
                raise self.blame(changes)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), fakes.operands):
            node.meta["value"] = value
        return Traced(module, self.output, self.differentiable, self.calls, self.read_outside, self.keys, changes)

    def _joint(self) -> list[Any]:
        """Results carry their keys in `self.keys`; tangents start as marked `empty` nodes."""
        subject, fakes = self.subject, self.fakes
        graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self.origins = Origins(graph, subject.layers)
        memory = {name: fake.untyped_storage() for name, fake in (fakes.weights | fakes.state).items()}
        outputs: list[Tensor] = []
        if "" in self.opaque:
            self.origins.new_block("model")
            self._place(self._opaque_call("", subject.run, fakes.inputs, None), fakes.inputs, list, [])
        else:
            args, kwargs = unflatten(self.inputs, self.call.structure)
            self.watching = True
            with SimplerMasks(), computing_in(subject.compute_dtype):
                output = subject.run(*args, **kwargs)
            self.watching = False
            self._check_host_randomness()
            outputs, self.output = flatten(output)
            self.fields = field_names(output, outputs)
            self._check_root(args, kwargs, memory)

        results = {Key(Role.OUTPUT, str(index)): tensor for index, tensor in enumerate(outputs)}
        self.differentiable = [tensor.requires_grad for tensor in outputs]
        inputs = {value: t for value, t in fakes.operands.items() if isinstance(t, Tensor) and t.requires_grad}
        roots = {key.name: tensor for key, tensor in results.items() if tensor.requires_grad}
        if subject.settings.pipelined:
            roots = {str(index): outputs[index] for index in find_loss(outputs, self.fields)}
        contexts = [context for context in self.contexts if context.requires_grad]
        if self.call.mode.grad and inputs and (roots or contexts):
            self.origins.start_backward([*roots.values(), *contexts])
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
        self.origins.switch(self.origins.current)
        self.keys = list(results)
        return list(results.values())

    def _check_root(self, args: Any, kwargs: Any, memory: dict[str, Any]) -> None:
        fakes, line = self.fakes, self.subject.first_line("")
        tensors, structure = flatten((args, kwargs))
        if structure != self.call.structure or any(a is not b or a._version for a, b in zip(tensors, self.inputs)):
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

    def blame(self, changes: list[Change]) -> Untraceable:
        sources = {source for change in changes for source in change.sources}
        first = min(sources, key=lambda source: (source not in self.written_at, source))
        line = self.written_at.get(first) or self.subject.first_line(first.path)
        return Untraceable({source.path for source in sources}, f"changes {first.attribute}", line, sources)

    def _check_host_randomness(self) -> None:
        if self.randomness.drawn():
            path = self.origins.current.path
            line = self.subject.first_line(path)
            raise Untraceable(self._alike(path), "draws from Python's or NumPy's random generator", line)

    def _alike(self, path: str) -> list[str]:
        """The modules of the same class: finding them one attempt at a time would take quadratic time."""
        cls = type(self.subject.modules[path])
        if not path or cls is nn.Sequential:
            return [path]
        return [
            other for other, m in self.subject.modules.items() if other and type(m) is cls and id(m) not in self.hidden
        ]

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        call_module, set_attribute = nn.Module._call_impl, nn.Module.__setattr__

        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self.watching or id(module) not in self.paths:
                return call_module(module, *args, **kwargs)
            self._check_host_randomness()
            path = self.paths[id(module)]
            if id(module) in self.hidden:
                return self._opaque(path, functools.partial(call_module, module), args, kwargs)
            with self.origins.module(path):
                output = call_module(module, *args, **kwargs)
                self._check_host_randomness()
            return output

        def write(module: nn.Module, name: str, value: Any) -> None:
            if self.watching and id(module) in self.paths:
                self.written_at[Source(self.paths[id(module)], name)] = current_line()
            set_attribute(module, name, value)

        def read(module: nn.Module, name: str) -> Any:
            if self.watching and id(module) in self.hidden:
                self._read_from_outside(module, name)
            return object.__getattribute__(module, name)

        def reseed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.watching:
                raise Untraceable(self._alike(self.origins.current.path), "sets the random generator", current_line())
            return function(*args, **kwargs)

        def no_recomputation(*_: Any, **__: Any) -> Iterator[None]:
            with self.origins.checkpoint():
                yield

        def reentrant(function: Callable[..., Any], _: bool, *args: Any) -> Any:
            with self.origins.checkpoint():
                return function(*args)

        real_generator, real_apply = (
            checkpoint._checkpoint_without_reentrant_generator,
            checkpoint.CheckpointFunction.apply,
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.object(nn.Module, "_call_impl", call))
            stack.enter_context(patch.object(nn.Module, "__setattr__", write))
            for owner, name in itertools.product((torch, torch.random, torch.cuda), _SEEDING):
                if hasattr(owner, name):
                    stack.enter_context(patch.object(owner, name, functools.partial(reseed, getattr(owner, name))))
            if self.hidden:
                stack.enter_context(patch.object(nn.Module, "__getattribute__", read))
            # Traced as it is, a checkpoint would draw new dropout masks. The `recompute` pass does its work.
            stack.enter_context(
                patch.object(
                    checkpoint,
                    "_checkpoint_without_reentrant_generator",
                    lambda *a, **k: (no_recomputation if self.watching else real_generator)(*a, **k),
                )
            )
            stack.enter_context(
                patch.object(
                    checkpoint.CheckpointFunction, "apply", lambda *a: (reentrant if self.watching else real_apply)(*a)
                )
            )
            yield

    def _read_from_outside(self, module: nn.Module, name: str) -> None:
        source, attributes = Source(self.paths[id(module)], name), object.__getattribute__(module, "__dict__")
        changing = source in self.volatile or (
            name in attributes["_buffers"] and Source(source.path, "_buffers") in self.volatile
        )
        if changing and name != "_buffers":
            raise Untraceable([self.origins.current.path], f"reads {source}, which changes", current_line())
        if name in attributes and name != "_buffers":
            self.read_outside.add(source)

    def _opaque_call(self, path: str, function: Any, inputs: list[Tensor], arguments: Structure | None) -> OpaqueCall:
        subject = self.subject
        names = subject.weights_within(path)
        return OpaqueCall(
            path=path,
            function=function,
            modules={inner: module for inner, module in subject.modules.items() if within(inner, path)},
            skip=subject.skip,
            slots=[subject.slots[name] for name in names],
            differentiable=[t.requires_grad and torch.is_grad_enabled() for t in self._operands(path, inputs)],
            arguments=arguments,
            repeats=first_positions(inputs),
            mode=Mode.current(subject.device.type),
            device=subject.device,
            compute_dtype=subject.compute_dtype,
            read_outside=self.read_outside,
        )

    def _operands(self, path: str, inputs: list[Tensor]) -> list[Tensor]:
        return [*(self.fakes.weights[name] for name in self.subject.weights_within(path)), *inputs]

    def _opaque(self, path: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.watching = False
        caller = self.origins.current.path
        inputs, arguments = flatten((args, kwargs))
        call = self._opaque_call(path, function, inputs, arguments)
        try:
            if any(
                isinstance(leaf, Constant) and (is_sealed(leaf.value) or isinstance(leaf.value, nn.Module))
                for leaf in leaves(arguments)
            ):
                raise Unpredictable("takes an object that cannot be taken apart")
            flags, changed = probe(
                call, self._operands(path, inputs), self.fakes.example_sizes, self.subject.real_state
            )
        except Unpredictable as error:
            raise Untraceable([caller], f"calls {path}, which runs eagerly and {error}", current_line()) from error
        if not changed <= self.volatile:
            raise Untraceable([], "", "", changed)
        if self.origins.current.checkpoint is not None:
            dtype = self.subject.compute_dtype

            def again(*args: Any, **kwargs: Any) -> Any:
                with computing_in(dtype):  # backward does not inherit it
                    return function(*args, **kwargs)

            call.function = functools.partial(checkpoint.checkpoint, again, use_reentrant=False)

        def like() -> list[Tensor]:
            shapes = [([self.fakes.symbolic(size) for size in shape], dtype) for shape, dtype in call.result_types]
            return [torch.empty(shape, dtype=dtype, device=self.subject.device) for shape, dtype in shapes]

        with self.origins.module(path):
            results = self._place(call, inputs, like, flags)
        self.watching = True
        assert call.result is not None
        return unflatten(results, call.result)

    def _place(self, call: OpaqueCall, inputs: list[Tensor], like: Any, flags: list[bool]) -> list[Tensor]:
        context, *results = _Placeholder.apply(self, call, like, flags, *self._operands(call.path, inputs))
        self.contexts.append(context)
        return results

    def mark(self, function: Callable[..., Any], operands: list[Tensor], like: list[Tensor]) -> list[Tensor]:
        self.calls.append(function)
        return list(OPAQUE(operands, like, len(self.calls) - 1))


def _tangent(graph: fx.Graph, name: str, output: Tensor) -> Tensor:
    tangent = torch.empty(output.shape, dtype=output.dtype, device=output.device)
    next(iter(reversed(graph.nodes))).meta["value"] = describe(Role.TANGENT, name, tangent)
    return tangent


def _is_data_dependent(error: Exception) -> bool:
    return any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape"))
