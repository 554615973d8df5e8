"""What the ways to exchange attention's operands have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...analysis.tokens import shape_of
from ...ir.aten import aten
from ...ir.deals import Deal, Dealt
from ...ir.values import Size, size_of
from ...kernels.attention import ATTENTION, ATTENTION_BACKWARD, MASK_SPANS
from ..layers.parts import resized
from .parts import WHOLE, SequenceBuilder

_HEADS_ADJACENT = (0, 2, 1, 3)


class Operands(NamedTuple):
    query: fx.Node
    key: fx.Node
    value: fx.Node


class Kernels:
    """Adds the calls of attention's operators to one graph. Layers with one mask share its spans."""

    def __init__(self, builder: SequenceBuilder) -> None:
        self.builder, self._spans = builder, dict[tuple[Any, ...], fx.Node]()

    def sum(self, first: fx.Node, second: fx.Node) -> fx.Node:
        return self.builder.add(aten.add.Tensor, (first, second), first.meta["val"], WHOLE)

    def spans(self, given: dict[str, Any], queries: Size) -> fx.Node | None:
        """The spans of the mask of a call with these arguments, and so many queries."""
        if not given["mask"]:
            return None
        names = "query_length", "key_length", "members", "member", "recipe", "is_causal"
        key = (
            *given["mask"],
            *(size_of(each.meta["val"]) if isinstance(each := given[n], fx.Node) else each for n in names),
        )
        if key not in self._spans:
            rows = next((shape[0] for shape in map(shape_of, given["mask"]) if shape[:1] not in ((), (1,))), 1)
            fake = self.builder.blank((rows, queries, 3), torch.int64, torch.device("cpu"))
            self._spans[key] = self.builder.call(
                MASK_SPANS, {name: given[name] for name in ("mask", *names)}, fake, WHOLE
            )
        return self._spans[key]

    def forward(self, given: dict[str, Any]) -> list[fx.Node]:
        query, size = given["query"], shape_of(given["value"])[3]
        fake, shape = query.meta["val"], shape_of(query)[:3]
        logsumexp = self.builder.blank(shape, torch.promote_types(fake.dtype, torch.float32), fake.device)
        fakes = [self.builder.fake(fake, (*shape, size), _HEADS_ADJACENT), logsumexp]
        return self._call(ATTENTION, {"earlier": None, "earlier_logsumexp": None} | given, fakes)

    def backward(self, given: dict[str, Any]) -> list[fx.Node]:
        operands = [given[name] for name in Operands._fields]
        fakes = [self.builder.fake(each.meta["val"], shape_of(each), _HEADS_ADJACENT) for each in operands]
        return self._call(ATTENTION_BACKWARD, given, fakes)

    def _call(self, op: Any, given: dict[str, Any], fakes: Sequence[Tensor]) -> list[fx.Node]:
        return self.builder.results_of(self.builder.call(op, given, list(fakes), WHOLE))


class ExchangeMethod(ABC):
    """One way to run one layer's attention. Making it adds nothing to the graph."""

    description: str
    imbalance = 1.0  # the busiest member's work, over the mean

    def __init__(self, kernels: Kernels, operands: Operands, given: dict[str, Any], salt: int, overlaps: bool) -> None:
        """`given` are the arguments of the call. `salt` tells apart the ranks that have one seed."""
        self.kernels, self.builder, self.operands, self.overlaps = kernels, kernels.builder, operands, overlaps
        names = list(given)
        self.shared, self._salt = {name: given[name] for name in names[names.index("mask") :]}, salt
        lengths = (given[name] for name in ("query_length", "key_length"))
        self.queries, self.keys = (
            Dealt(2, Deal.of(size_of(each.meta["val"]) if isinstance(each, fx.Node) else each, self.builder.members))
            for each in lengths
        )

    @abstractmethod
    def traffic(self, trains: bool) -> tuple[float, int]:
        """Return the bytes that a member sends in a step, and the number of transfers."""

    @abstractmethod
    def forward(self, call: fx.Node) -> Sequence[fx.Node]:
        """Add the ops that compute a call's results, and return those."""

    @abstractmethod
    def backward(self, call: fx.Node) -> Sequence[fx.Node]:
        """Likewise for a call of the backward."""

    def nbytes(self, *tensors: fx.Node) -> int:
        return sum(self.builder.at_example(math.prod(shape_of(each))) * each.meta["val"].itemsize for each in tensors)

    def whole(self, part: fx.Node, dealt: Dealt, order: Sequence[int] | None = None) -> Tensor:
        """The type of the tensor that this is a member's part of."""
        shape = resized(shape_of(part), dealt.dim, dealt.cut.count * dealt.cut.inner)
        return self.builder.fake(part.meta["val"], shape, order)

    def seed(self, half: int = 0) -> fx.Node | None:
        """The seed for dropout, which is another for each rank and for each half of its heads."""
        if (seed := self.shared["seed"]) is None:
            return None
        return self.builder.add(aten.add.Tensor, (seed, 2 * self._salt + half), seed.meta["val"], WHOLE)
