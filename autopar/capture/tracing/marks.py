"""Marks the places in a trace where opaque modules run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from ...ir.aten import OPAQUE, OpaqueLayer
from ..call import Mode
from ..eager.dry_run import Unpredictable
from ..eager.layers import Layer
from ..eager.loan import ModuleWeights
from ..eager.opaque import OpaqueCall
from ..eager.probe import probe
from ..precision import computing_in
from ..state import StateSource
from ..structure import Constant, Structure, describe_sealed, first_positions, flatten, is_sealed, leaves, unflatten
from ..untraceable import Untraceable, current_line
from .fakes import Fakes
from .origins import Origins
from .subject import Subject, within


class _Placeholder(torch.autograd.Function):
    """Leaves one `autopar::opaque` node in forward, and one in backward."""

    @staticmethod
    def forward(ctx: Any, marks: Marks, call: OpaqueCall, like: Any, flags: list[bool], *operands: Tensor) -> Any:
        ctx.marks, ctx.call, ctx.operands, ctx.is_autopars = marks, call, operands, True
        context, *results = marks.mark(call.forward, list(operands), [torch.empty(0), *like()], call.layers(False))
        ctx.context = context.detach()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result, flag in zip(results, flags) if not flag))
        return context, *results

    @staticmethod
    def backward(ctx: Any, _: Tensor, *tangents: Tensor | None) -> Any:
        call: OpaqueCall = ctx.call
        like = [t.new_empty(t.shape) for t, flag in zip(ctx.operands, call.differentiable) if flag]
        present = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
        operands = [ctx.context, *ctx.operands[: len(call.weights.names)], *present.values()]
        gradients = iter(
            ctx.marks.mark(functools.partial(call.backward, list(present)), operands, like, call.layers(True))
        )
        return None, None, None, None, *(next(gradients) if flag else None for flag in call.differentiable)


def opaque_result(tensor: Tensor) -> tuple[OpaqueCall, int] | None:
    """The opaque call that returned this tensor, and its place among the results."""
    node: Any = tensor.grad_fn
    call = getattr(node, "call", None)
    return (call, tensor.output_nr - 1) if isinstance(call, OpaqueCall) else None


def weights_of(subject: Subject, path: str, by_layer: bool) -> ModuleWeights:
    """Describe the weights that a module needs to run eagerly, and if it is to get them `by_layer`, its layers."""
    names, parameters = subject.weights_within(path), subject.settings.parameters
    dtypes = [
        (parameters[name].is_floating_point() and subject.compute_dtype) or parameters[name].dtype for name in names
    ]
    weights = ModuleWeights(path or "the model", names, [subject.slots[name] for name in names], dtypes)
    weights.check.expects_writes = subject.writes_weights
    weights.without_dynamo = subject.without_dynamo(path)
    places = {name: place for place, name in enumerate(names)}
    for layer, own in (subject.layers_within(path) if by_layer else {}).items():
        weights.layers.append(Layer(layer, tuple(places[name] for name in own), tuple(own), layer in subject.fused))
        weights.modules.append(subject.modules[layer])
    return weights


class Marks:
    """Puts an `autopar::opaque` node into the trace for each opaque call, and keeps the functions behind them."""

    def __init__(self, subject: Subject, fakes: Fakes, volatile: set[StateSource]) -> None:
        self.subject, self.fakes, self.volatile = subject, fakes, volatile
        self.calls: list[Callable[..., Any]] = []  # what each mark stands for
        self.layers: dict[int, list[OpaqueLayer]] = {}  # and its layers
        self.contexts: list[Tensor] = []
        self.read_outside: set[StateSource] = set()

    def root(self) -> None:
        """Mark the whole model's call."""
        inputs = self.fakes.inputs
        self._place(self._opaque_call("", self.subject.run, inputs, None), inputs, list, [])

    def module(self, path: str, function: Callable[..., Any], args: Any, kwargs: Any, origins: Origins) -> Any:
        """Mark a module's call. Returns what the module would, with fake tensors."""
        caller = origins.current.path
        inputs, arguments = flatten((args, kwargs))
        call = self._opaque_call(path, function, inputs, arguments)
        try:
            for leaf in leaves(arguments):
                if isinstance(leaf, Constant) and (is_sealed(leaf.value) or isinstance(leaf.value, nn.Module)):
                    raise Unpredictable(f"takes {describe_sealed(leaf.value)}")
            flags, changed = probe(
                call, self._operands(path, inputs), self.fakes.example_sizes, self.subject.real_state
            )
        except Unpredictable as error:
            raise Untraceable([caller], f"calls {path}, which runs eagerly and {error}", current_line()) from error
        if not changed <= self.volatile:
            raise Untraceable([], "", "", changed)
        if origins.current.checkpoint is not None:
            dtype = self.subject.compute_dtype

            def again(*args: Any, **kwargs: Any) -> Any:
                with computing_in(dtype):  # backward does not inherit it
                    return function(*args, **kwargs)

            call.function = functools.partial(checkpoint.checkpoint, again, use_reentrant=False)

        def like() -> list[Tensor]:
            shapes = [([self.fakes.symbolic(size) for size in shape], dtype) for shape, dtype in call.result_types]
            return [torch.empty(shape, dtype=dtype, device=self.subject.device) for shape, dtype in shapes]

        with origins.module(path):
            results = self._place(call, inputs, like, flags)
        assert call.result is not None
        return unflatten(results, call.result)

    def _opaque_call(self, path: str, function: Any, inputs: list[Tensor], arguments: Structure | None) -> OpaqueCall:
        subject = self.subject
        return OpaqueCall(
            path=path,
            function=function,
            modules={inner: module for inner, module in subject.modules.items() if within(inner, path)},
            skip=subject.skip,
            weights=weights_of(subject, path, by_layer=not (subject.writes_weights or subject.settings.pipelined)),
            differentiable=[t.requires_grad and torch.is_grad_enabled() for t in self._operands(path, inputs)],
            arguments=arguments,
            repeats=first_positions(inputs),
            mode=Mode.current(subject.device.type),
            device=subject.device,
            compute_dtype=subject.compute_dtype,
            read_outside=self.read_outside,
            sparse=subject.settings.sparse,
        )

    def _operands(self, path: str, inputs: list[Tensor]) -> list[Tensor]:
        return [*(self.fakes.weights[name] for name in self.subject.weights_within(path)), *inputs]

    def _place(self, call: OpaqueCall, inputs: list[Tensor], like: Any, flags: list[bool]) -> list[Tensor]:
        context, *results = _Placeholder.apply(self, call, like, flags, *self._operands(call.path, inputs))
        self.contexts.append(context)
        return results

    def mark(
        self, function: Callable[..., Any], operands: list[Tensor], like: list[Tensor], layers: list[OpaqueLayer]
    ) -> list[Tensor]:
        if layers:
            self.layers[len(self.calls)] = layers
        self.calls.append(function)
        return list(OPAQUE(operands, like, len(self.calls) - 1))
