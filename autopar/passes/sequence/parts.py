"""Adds ops on a member's positions. What members differ in is a symbol, so that all run the same graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from ...analysis.tokens import shape_of
from ...ir import Axis, Role
from ...ir.aten import Share, Trace, aten
from ...ir.deals import POSITIONS, Deal, Dealt
from ...ir.placement import Partial, Placement, Replicate
from ...ir.values import Size, describe
from ..layers.parts import Shape, resized
from ..layers.symbols import SymbolBuilder

WHOLE = Replicate()


class SequenceBuilder(SymbolBuilder):
    """Adds typed ops to the graph of a context group."""

    axis = Axis.CONTEXT

    def __init__(self, graph: fx.Graph, trace: Trace, members: int) -> None:
        super().__init__(graph, trace, members)
        self._made: dict[object, fx.Node] = {}

    def at(self, following: fx.Node) -> contextlib.AbstractContextManager[Any]:
        self._made.clear()
        return super().at(following)

    def _symbol(self, deal: Deal | None) -> sympy.Symbol:
        for symbol, known in self.symbols.items():
            if isinstance(known, Share) and known.deal == deal:
                return symbol
        share = Share("member" if deal is None else f"share_{len(self.symbols)}", -1, -1, 0, deal)
        symbol = self.declare(share)
        number = self.number(symbol)
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(share.name)
        node.meta.update(val=number, value=describe(Role.SIZE, symbol.name, number))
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
