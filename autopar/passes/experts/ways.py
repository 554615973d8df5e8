"""Adds the ops of routing for one layer: the ways from its tokens to its experts, and back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from ...analysis.experts.indices import Sorting
from ...analysis.tokens import shape_of
from ...ir.aten import aten
from ...ir.cuts import Cut, Segment
from ...ir.routing import EXPERT_ROWS, FROM_EXPERTS, TO_EXPERTS
from ...ir.values import Size
from ..layers.parts import Shape
from .parts import WHOLE, RowBuilder


class Arrivals(NamedTuple):
    """The picks, and the results of `EXPERT_ROWS`."""

    picked: fx.Node
    experts: fx.Node
    ends: fx.Node
    ends_on_host: fx.Node


class Ways:
    """Without a `sorting`, each of the `pairs` that the offsets divide counts as a token with one expert."""

    def __init__(self, builder: RowBuilder, offsets: fx.Node, pairs: Size, sorting: Sorting | None) -> None:
        self._builder, self._offsets, self._sorting = builder, offsets, sorting
        self.tokens, self.picks = (sorting.tokens, sorting.picks) if sorting else (pairs, 1)
        self.experts, members = int(shape_of(offsets)[0]), builder.members
        self.cut = Cut.of([Segment(1, self.experts, 1)], members)
        most = int(self.cut.local_size(0))
        even, worst = self.picks * members * most / self.experts, members * min(self.picks, most)
        #: The number of pairs at this rank's experts.
        self.count = builder.load("pairs", self.tokens, even, worst)

    @contextlib.contextmanager
    def at_the_tokens(self) -> Iterator[None]:
        """A block whose nodes run where the tokens are."""
        origin = self._builder.origin
        self._builder.origin = replace(origin, routed=False)
        yield
        self._builder.origin = origin

    @functools.cached_property
    def arrivals(self) -> Arrivals:
        """Its nodes are added when it is first read."""
        builder, device, own = (
            self._builder,
            self._offsets.meta["val"].device,
            self.cut.local_size(self._builder.member),
        )
        fakes = [
            builder.blank((self.count,), torch.int64, device),
            builder.blank((own,), torch.int32, device),
            builder.blank((own,), torch.int32, torch.device("cpu")),
        ]
        with self.at_the_tokens():
            picked = builder.view(self._picked(), (self.tokens, self.picks), WHOLE)
            found = Arrivals(picked, *builder.several(EXPERT_ROWS, (picked, self.experts, not self._sorting), fakes))
        builder.count_rows(found.experts)
        return found

    def _picked(self) -> fx.Node:
        if self._sorting:
            return self._sorting.picked
        builder, device = self._builder, self._offsets.meta["val"].device
        numbers, experts = (builder.blank((self.tokens,), dtype, device) for dtype in (torch.int32, torch.int64))
        options = {"dtype": torch.int32, "device": device}
        rows = builder.add(aten.arange.default, (builder.size(self.tokens),), numbers, WHOLE, options)
        return builder.add(aten.searchsorted.Tensor, (self._offsets, rows), experts, WHOLE, {"right": True})

    def there(self, tensor: fx.Node, row: Shape, by_pair: bool) -> fx.Node:
        """A row for each pair at the experts, from a tensor with one for each token or for each pair."""
        builder, picked = self._builder, self.arrivals.picked
        with self.at_the_tokens():
            sent = builder.like(tensor, (self.tokens, *[self.picks] * by_pair, *row))
            return builder.add(
                TO_EXPERTS, (picked, sent, by_pair), builder.fake(tensor.meta["val"], (self.count, *row)), WHOLE
            )

    def back(self, rows: fx.Node, shape: Shape, by_pair: bool) -> fx.Node:
        """The rows of the pairs where their tokens are, or each token's sum of them, viewed in this shape."""
        builder = self._builder
        fake = builder.fake(rows.meta["val"], (self.tokens, *[self.picks] * by_pair, *shape_of(rows)[1:]))
        with self.at_the_tokens():
            return builder.like(builder.add(FROM_EXPERTS, (self.arrivals.picked, rows, by_pair), fake, WHOLE), shape)
