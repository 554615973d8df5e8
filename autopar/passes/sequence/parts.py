"""Adds ops on a member's positions. What members differ in is a symbol, so that all run the same graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...analysis.tokens import shape_of
from ...ir import Axis, Role
from ...ir.aten import Share, Trace, aten
from ...ir.deals import POSITIONS, Deal, Dealt
from ...ir.placement import Partial, Placement, Replicate
from ...ir.values import Size, describe
from ...torch_compat.symbols import Symbols
from ...torch_compat.tracing import FakeMode, faking, mode_of
from ..layers.parts import PartBuilder, Shape, resized

WHOLE = Replicate()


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


class SequenceBuilder(PartBuilder):
    """Adds typed ops to the graph of a context group. `symbols` are the trace's, and those that it has added."""

    axis = Axis.CONTEXT

    def __init__(self, graph: fx.Graph, trace: Trace, members: int) -> None:
        super().__init__(graph, trace.example_sizes, members, 0)
        self.symbols, self._like = dict(trace.symbols), _some_fake(trace.graph)
        self._made: dict[object, fx.Node] = {}

    def at(self, following: fx.Node) -> contextlib.AbstractContextManager[Any]:
        self._made.clear()
        return super().at(following)

    def mark(self, node: fx.Node, placement: Placement) -> fx.Node:
        """A node's marks speak of the tensor axis, so it gets none."""
        return node

    def _symbol(self, deal: Deal | None) -> sympy.Symbol:
        for symbol, known in self.symbols.items():
            if isinstance(known, Share) and known.deal == deal:
                return symbol
        share = Share("member" if deal is None else f"share_{len(self.symbols)}", -1, -1, 0, deal)
        share = replace(share, example=share.at({key: each.example for key, each in self.symbols.items()}, None))
        symbol, number = mode_of(self._like).shape_env.dimension(share.name, max(share.example, 2))
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(share.name)
        node.meta.update(val=number, value=describe(Role.SIZE, symbol.name, number))
        self.symbols[symbol], self._symbols[symbol.name], self._examples[symbol] = share, number, max(share.example, 2)
        return symbol

    @property
    def index(self) -> fx.Node:
        """The number of the member that runs the graph."""
        node: fx.Node = self.size(self._symbol(None))
        return node

    def own(self, deal: Deal) -> Size:
        """How many of a deal's positions a member has."""
        deal = deal.window(0, deal.count)
        if all(isinstance(size, int) for size in vars(deal).values()) and (count := _equal_shares(deal)) is not None:
            return count
        return self._symbol(deal) if deal.count != 0 else 0

    def local_shape(self, shape: Shape, placement: Placement) -> Shape:
        if not isinstance(placement, Dealt):
            return shape
        dim, deal = placement
        return resized(shape, dim, deal.outer * self.own(deal) * deal.inner)

    def _once(self, key: object, make: Callable[[], fx.Node]) -> fx.Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def blank(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A dense fake tensor."""
        with faking(mode_of(self._like)):
            return self.fake(torch.empty((), dtype=dtype, device=device), shape)

    def take(self, whole: fx.Node, placement: Any) -> fx.Node:
        """A member's part of a whole tensor."""
        (dim, deal), shape, device = placement, shape_of(whole), whole.meta["val"].device

        def positions() -> fx.Node:
            args = *map(self.size, (deal.length, deal.start, deal.count)), deal.members, self.index, device
            return self.add(POSITIONS, args, self.blank((self.own(deal),), torch.int64, device), WHOLE)

        indices = self._once((deal.window(0, deal.count), device), positions)
        if (deal.outer, deal.inner) == (1, 1):
            return self._shaped(
                aten.index_select.default, whole, self.local_shape(shape, placement), WHOLE, dim, indices
            )
        rows = self.view(whole, resized(shape, dim, deal.outer, deal.count, deal.inner), WHOLE)
        own = self.take(rows, Dealt(dim + 1, deal.window(0, deal.count)))
        return self.view(own, self.local_shape(shape, placement), placement)

    def term(self, whole: fx.Node) -> fx.Node:
        """A member's term of a tensor that the first member supplies alone."""
        device = whole.meta["val"].device

        def is_other() -> fx.Node:
            options = {"dtype": torch.int64, "device": device}
            index = self.add(aten.full.default, ([], self.index), self.blank((), torch.int64, device), WHOLE, options)
            return self.add(aten.ne.Scalar, (index, 0), self.blank((), torch.bool, device), WHOLE)

        return self._shaped(aten.masked_fill.Scalar, whole, shape_of(whole), Partial(), self._once(device, is_other), 0)


@functools.lru_cache(maxsize=256)
def _equal_shares(deal: Deal) -> int | None:
    count, *others = set(map(deal.held_by, range(deal.members)))
    return None if others else count
