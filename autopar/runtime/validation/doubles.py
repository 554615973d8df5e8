"""Stands in for a capture's opaque modules, so that only traced code is compared.

An opaque module may count its calls or read a clock. So it runs once, without gradients, and later runs are given its
recorded results. Its arguments and its results' gradients are compared, and its arguments get made-up gradients.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capture.eager.opaque import OpaqueCall
from ...capture.structure import Structure, flatten, unflatten
from ...ir.values import Sizes
from .sketches import Quantity, Sketch, Sketches, noise, unobserved


class _Recorded(NamedTuple):
    """One call of an opaque module."""

    inputs: list[Sketch]
    results: list[Tensor]
    structure: Structure


class _Context(NamedTuple):
    """What a call's backward needs: the module's path, and the name, shape, dtype and device of each argument."""

    path: str
    inputs: list[tuple[str, torch.Size, torch.dtype, torch.device]]


class Doubles:
    """The recorded calls of opaque modules."""

    def __init__(self) -> None:
        self._recorded: dict[str, list[_Recorded]] = {}
        self.start(Sketches())

    def start(self, sketches: Sketches) -> None:
        """Begin a run."""
        self._sketches, self._calls = sketches, Counter[str]()
        self.in_backward = False
        self.factor = 1  # by which this run's gradients are too small

    def call(self, path: str, run: Callable[[], Any], args: Any, kwargs: Any, trains: bool) -> Any:
        """Stand in for a call in eager code. `run` runs the module; `trains` says that it has trainable weights."""
        inputs, recorded = _named_tensors(args, kwargs), self._recorded.setdefault(path, [])
        if self.in_backward:  # a checkpoint repeats one of the calls
            sketches = [Sketch.of(tensor) for tensor in inputs.values()]
            found = min(recorded, key=lambda each: _distance(each.inputs, sketches))
        else:
            if self._calls[path] == len(recorded):
                sketches, (results, structure) = [Sketch.of(tensor) for tensor in inputs.values()], flatten(run())
                recorded.append(_Recorded(sketches, [tensor.detach().contiguous() for tensor in results], structure))
            found = self._next(path, inputs)
        weights, context = torch.empty(0, requires_grad=trains), _context(path, inputs)
        return unflatten(_Cut.apply(self, context, found.results, weights, *inputs.values()), found.structure)

    def forward(self, call: OpaqueCall, operands: Sequence[Tensor], sizes: Sizes) -> tuple[Any, ...]:
        """Stand in for an opaque region's forward."""
        assert call.arguments is not None
        inputs = _named_tensors(*unflatten(operands, call.arguments, sizes))
        return _context(call.path, inputs), *(tensor.clone() for tensor in self._next(call.path, inputs).results)

    def backward(self, context: _Context, tangents: Mapping[int, Tensor | None]) -> list[Tensor | None]:
        """Return a gradient for each argument: noise, as large as the tangents."""
        present = {index: tangent for index, tangent in tangents.items() if tangent is not None}
        if not present:
            return [None] * len(context.inputs)
        for index, tangent in present.items():
            quantity = Quantity(f"the gradient of result {index} of {context.path}", optional=True)
            self._sketches.add(quantity, tangent, self.factor)
        gradients: list[Tensor | None] = []
        for name, shape, dtype, device in context.inputs:
            with unobserved(device):
                norm = torch.stack([tangent.abs().float().norm().to(device) for tangent in present.values()]).norm()
                values = noise(f"{context.path} {name}", shape, torch.float32, device)
                gradients.append((values * norm / math.sqrt(shape.numel() or 1)).to(dtype))
        return gradients

    def _next(self, path: str, inputs: Mapping[str, Tensor]) -> _Recorded:
        self._calls[path] += 1
        for name, tensor in inputs.items():
            self._sketches.add(
                Quantity(f"argument {name} in call {self._calls[path]} of {path}", optional=True), tensor
            )
        return self._recorded[path][self._calls[path] - 1]


class _Cut(torch.autograd.Function):
    """Returns a call's recorded results, and hands their gradients to the doubles."""

    @staticmethod
    def forward(ctx: Any, doubles: Doubles, context: _Context, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.doubles, ctx.context = doubles, context
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = ctx.doubles.backward(ctx.context, dict(enumerate(tangents)))
        return (
            None,
            None,
            None,
            None,
            *(each if flag else None for each, flag in zip(gradients, ctx.needs_input_grad[4:])),
        )


def _named_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """A call's tensors in the order of `flatten`, each named for its argument."""
    given = (*enumerate(args), *kwargs.items())
    return {f"{key}[{index}]": tensor for key, value in given for index, tensor in enumerate(flatten(value)[0])}


def _context(path: str, inputs: Mapping[str, Tensor]) -> _Context:
    return _Context(path, [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in inputs.items()])


def _distance(first: Sequence[Sketch], second: Sequence[Sketch]) -> float:
    if [sketch.shape for sketch in first] != [sketch.shape for sketch in second]:
        return math.inf
    return sum(float((one.sums - other.sums).nan_to_num(0, 0, 0).norm()) for one, other in zip(first, second))
