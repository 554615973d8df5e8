"""Writes down what a model's code asks of torch, to show that it treats a symbol as it treats the number.

Python has many ways to tell the two apart, and not all can be intercepted. If one is taken, the transcripts of the
two traces differ. Their graphs would not do for this, since torch itself records other ops for a symbol.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ir.values import evaluate
from ...torch_compat.symbols import SYMBOLIC, example_of
from ...torch_compat.tracing import is_fake
from ..structure import SCALARS, Computed, Constant, Container, Structure, flatten
from .fakes import Fakes


class Transcript(TorchFunctionMode):
    """While `wanted()`, notes each of torch's functions that meets a tensor, with its arguments in the example."""

    def __init__(self, fakes: Fakes, wanted: Callable[[], bool]) -> None:
        super().__init__()
        self.entries: list[Any] = []
        self._wanted, self._count = wanted, itertools.count()
        self._sizes = {symbol: dimension.example for symbol, dimension in fakes.symbols.items()}
        self._labels: dict[Tensor, int] = {}
        self._label([operand for operand in fakes.operands.values() if isinstance(operand, Tensor)])

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.add(func, (args, kwargs or {}), result)
        return result

    def add(self, what: Any, given: Any, result: Any = None) -> None:
        """Note that `what` was given these values, and returned this."""
        if self._wanted():
            (operands, structure), results = flatten(given), flatten(result)[0]
            if operands or results or isinstance(what, str):
                labels = [self._labels.get(tensor) if is_fake(tensor) else id(tensor) for tensor in operands]
                self.entries.append((what, labels, self._in_example(structure)))
                self._label(results)

    def _label(self, tensors: list[Tensor]) -> None:
        self._labels.update(zip(tensors, self._count))

    def _in_example(self, structure: Structure) -> Structure:
        match structure:
            case Container(kind, children):
                return Container(kind, tuple(map(self._in_example, children)))
            case Computed(size):
                return Constant(evaluate(size, self._sizes))
            case Constant(value):
                return Constant(_comparable(value))
        return structure


def _comparable(value: Any) -> Any:
    """What two traces can share of a value. Each may have its own copy of a function or an object."""
    if isinstance(value, slice):
        return tuple(map(_comparable, (value.start, value.stop, value.step)))
    return example_of(value) if isinstance(value, SYMBOLIC) else value if isinstance(value, SCALARS) else type(value)
