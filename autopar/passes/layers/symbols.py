"""Adds ops whose types have symbols that tracing did not make."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...analysis.tokens import shape_of
from ...ir.aten import Derived, Trace, aten
from ...ir.placement import Placement, Replicate
from ...torch_compat.symbols import Symbols
from ...torch_compat.tracing import FakeMode, faking, mode_of
from .parts import PartBuilder, Shape


def allow_symbols(graph: fx.Graph) -> None:
    """Type a graph anew, if it was traced for fixed sizes, so that its tensors can meet those with symbolic ones."""
    symbols, made = Symbols(), dict[int, tuple[Tensor, Tensor]]()
    symbols.seal()

    def retyped(fake: Any) -> Any:
        if isinstance(fake, list | tuple):
            return [retyped(each) for each in fake]
        if not isinstance(fake, Tensor):
            return fake
        if id(fake) not in made:  # equal layers share their fakes
            new = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
            made[id(fake)] = fake, new.conj() if fake.is_conj() else new
        return made[id(fake)][1]

    if mode_of(_some_fake(graph)).shape_env is None:
        with FakeMode(symbols):
            for node in graph.nodes:
                node.meta["val"] = retyped(node.meta.get("val"))


def _some_fake(graph: fx.Graph) -> Tensor:
    return next(fake for node in graph.nodes if isinstance(fake := node.meta.get("val"), Tensor))


class SymbolBuilder(PartBuilder):
    """`symbols` are the trace's, and those that it has declared. The trace must `allow_symbols`."""

    def __init__(self, graph: fx.Graph, trace: Trace, members: int, member: int = 0) -> None:
        super().__init__(graph, trace.example_sizes, members, member)
        self.symbols, self._like = dict(trace.symbols), _some_fake(trace.graph)

    def mark(self, node: fx.Node, placement: Placement) -> fx.Node:
        """A node's marks speak of the tensor axis, so it gets none."""
        return node

    def declare(self, derived: Derived) -> sympy.Symbol:
        """Make a symbol. Its example is worked out here."""
        derived = replace(derived, example=derived.at({key: each.example for key, each in self.symbols.items()}, None))
        symbol, number = mode_of(self._like).shape_env.dimension(derived.name, max(derived.example, 2))
        self.symbols[symbol], self._symbols[symbol.name], self._examples[symbol] = (
            derived,
            number,
            max(derived.example, 2),
        )
        return symbol

    def blank(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A dense fake tensor."""
        with faking(mode_of(self._like)):
            return self.fake(torch.empty((), dtype=dtype, device=device), shape)

    def like(self, tensor: fx.Node, shape: Shape, dtype: torch.dtype | None = None) -> fx.Node:
        """A tensor's elements, in this shape and dtype."""
        fake = tensor.meta["val"]
        if dtype not in (None, fake.dtype):
            cast = self.blank(shape_of(tensor), dtype, fake.device)
            tensor = self.add(aten._to_copy.default, (tensor,), cast, Replicate(), {"dtype": dtype})
        return tensor if shape_of(tensor) == shape else self.view(tensor, shape, Replicate())

    def several(self, op: Any, args: tuple[Any, ...], fakes: list[Any]) -> list[fx.Node]:
        """Add a call, and return a node for each of its results."""
        return self.results_of(self.add(op, args, fakes, Replicate()))

    def results_of(self, call: fx.Node) -> list[fx.Node]:
        return [
            self.add(operator.getitem, (call, place), fake, Replicate()) for place, fake in enumerate(call.meta["val"])
        ]
