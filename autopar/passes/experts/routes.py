"""Adds the ops that work out one layer's routes, and those that take a tensor along them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ...analysis.tokens import shape_of
from ...ir import Axis
from ...ir.aten import aten
from ...ir.redistribution import Delivery, redistribute
from ...ir.routing import Routed
from ...ir.values import Size, size_of
from ...kernels.routing import COUNT_ROUTES, INCOMING, OUTGOING, SPREAD_ROWS, SUM_ROWS, counts_shape
from ..layers.parts import Shape
from .parts import WHOLE, RowBuilder

_HOST = torch.device("cpu")


class Routes:
    """Making it adds the ops that stand for a call of `EXPERT_ROWS`. With one member, nothing travels."""

    def __init__(self, builder: RowBuilder, call: fx.Node, layer: int, work: str, chunks: int) -> None:
        args: Any = call.args
        self.builder, self.picked, self.experts, self._layer, self._work = builder, args[0], args[1], layer, work
        self.device, self.picks, members = (
            self.picked.meta["val"].device,
            int(shape_of(self.picked)[1]),
            builder.members,
        )
        self.pairs, self.own_experts = (size_of(fake.shape[0]) for fake in call.meta["val"][:2])
        self.tokens = self.sent = self.received = shape_of(self.picked)[0]
        self.counts: fx.Node | None = None
        if members > 1:
            self._declare_sizes(chunks)
            shape = counts_shape(self.experts, members, chunks)
            own = builder.add(COUNT_ROUTES, (self.picked, self.experts, members, chunks), self.blank(shape), WHOLE)
            self.counts = self.deliver(own, builder.blank((2, *shape), torch.int64, _HOST), None, True)
        self.chunks = [Chunk(self, number) for number in range(chunks)]

    def _declare_sizes(self, chunks: int) -> None:
        builder, members, picks = self.builder, self.builder.members, self.picks
        tokens: Size = builder.symbols[self.pairs].tokens
        elsewhere = self.experts - -(-self.experts // members)
        ranks = members * (1 - math.comb(elsewhere, picks) / max(math.comb(self.experts, picks), 1))  # for a token
        self.sent = builder.load("sent", tokens, ranks / chunks, min(picks, members) / chunks)
        self.received = builder.load("received", tokens, ranks / chunks, members / chunks)
        self.tokens = builder.load("chunk", tokens, 1 / chunks, 1 / chunks) if chunks > 1 else self.tokens

    def blank(self, shape: Shape, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.builder.blank(shape, dtype, self.device)

    def move(self, to_experts: bool) -> None:
        """Make the next nodes run at the experts, or at the tokens."""
        self.builder.origin = replace(self.builder.origin, routed=to_experts)

    def deliver(self, rows: fx.Node, fake: Tensor, chunk: int | None, to_experts: bool) -> fx.Node:
        ends, shape = (Routed(not to_experts, chunk), Routed(to_experts, chunk)), shape_of(rows)
        options = {"layer": self._layer, "work": self._work, "backward": self.builder.origin.backward}
        moved = Delivery(*ends, shape, tuple(range(len(shape))), axis=Axis.EXPERT, **options)  # type: ignore[arg-type]
        return self.builder.add(redistribute, (moved, rows, *filter(None, [self.counts])), fake, WHOLE)


class Chunk:
    """The routes of some of the tokens."""

    def __init__(self, routes: Routes, number: int) -> None:
        self._routes, self._builder, self._number = routes, routes.builder, number
        builder, blank, slots = routes.builder, routes.blank, routes.picked
        if routes.counts:
            routes.move(to_experts=False)
            fakes = [blank((routes.sent,)), blank((routes.sent, routes.picks), torch.int32)]
            fakes += [blank((routes.sent,)), blank((routes.tokens,))]
            args = routes.picked, routes.counts, routes.experts, number
            self._tokens, slots, *self._by_token = builder.several(OUTGOING, args, fakes)
            slots = self._travel(slots, to_experts=True)
        routes.move(to_experts=True)
        pairs, ends = blank((routes.pairs,)), blank((routes.own_experts,), torch.int32)
        on_host = builder.blank((routes.own_experts,), torch.int32, _HOST)
        fakes = [pairs, pairs, pairs, ends, on_host if routes.counts else ends, pairs, blank((routes.received,))]
        found = builder.several(INCOMING, (slots, routes.counts, routes.own_experts, number), fakes)
        self._places, self._rows, self._by_row = found[0], found[1], found[5:]
        #: What stands for the results of `EXPERT_ROWS`.
        self.arrivals = found[2:5]
        if not routes.counts:
            self.arrivals[2] = builder.add(aten._to_copy.default, (found[3],), on_host, WHOLE, {"device": _HOST})

    def _travel(self, rows: fx.Node, to_experts: bool) -> fx.Node:
        routes = self._routes
        if routes.counts:
            count = routes.received if to_experts else routes.sent
            rows = routes.deliver(rows, self._resized(rows, count), self._number, to_experts)
        routes.move(to_experts)
        return rows

    def _resized(self, tensor: fx.Node, *sizes: Size, dims: int = 1) -> Tensor:
        """The type of a tensor with these sizes in place of its first dimensions."""
        return self._builder.fake(tensor.meta["val"], (*sizes, *shape_of(tensor)[dims:]))

    def _taken(self, tensor: fx.Node, indices: fx.Node) -> fx.Node:
        fake = self._resized(tensor, shape_of(indices)[0])
        return self._builder.add(aten.index_select.default, (tensor, 0, indices), fake, WHOLE)

    def there(self, tensor: fx.Node, by_pair: bool) -> fx.Node:
        """Stands for `TO_EXPERTS`."""
        routes = self._routes
        routes.move(to_experts=False)
        arrived = self._travel(self._taken(tensor, self._tokens) if routes.counts else tensor, to_experts=True)
        if not by_pair:
            return self._taken(arrived, self._rows)
        flat = self._resized(arrived, routes.received * routes.picks, dims=2)
        shape = [-1, *shape_of(arrived)[2:]]
        return self._taken(self._builder.add(aten.view.default, (arrived, shape), flat, WHOLE), self._places)

    def back(self, rows: fx.Node, by_pair: bool) -> fx.Node:
        """Stands for `FROM_EXPERTS`, on this chunk's tokens."""
        routes, builder = self._routes, self._builder
        routes.move(to_experts=True)
        if by_pair:
            fake = self._resized(rows, routes.received, routes.picks)
            rows = builder.add(SPREAD_ROWS, (rows, self._places, self._by_row[1], routes.picks), fake, WHOLE)
        else:
            rows = builder.add(SUM_ROWS, (rows, *self._by_row), self._resized(rows, routes.received), WHOLE)
        rows = self._travel(rows, to_experts=False)
        if not routes.counts:
            return rows
        return builder.add(SUM_ROWS, (rows, *self._by_token), self._resized(rows, routes.tokens), WHOLE)
