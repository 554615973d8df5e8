"""Attention for which the members trade their positions for heads, and back, as in Ulysses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from ...analysis.tokens import shape_of
from ...ir.aten import arguments, aten
from ...ir.deals import Deal, Dealt
from ...kernels.attention import Keys
from ..layers.parts import resized
from .methods import ExchangeMethod
from .parts import WHOLE


class _Half(NamedTuple):
    """Heads that travel and compute together: some key heads, and some of the query heads that each serves."""

    keys: range
    group: range


class HeadExchange(ExchangeMethod):
    """Each member gets whole key heads. Those are repeated only if that shares the work out more evenly."""

    description = "trades positions for heads"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        members, (heads, key_heads) = self.builder.members, (int(shape_of(each)[1]) for each in self.operands[:2])

        def most_heads(times: int) -> int:
            return -(-key_heads * times // members) * (heads // key_heads // times)

        self._times = int(min(sympy.divisors(heads // key_heads), key=most_heads))
        self._key_heads, self._group = key_heads * self._times, heads // key_heads // self._times
        self.imbalance = most_heads(self._times) * members / heads
        keys, group = range(self._key_heads), range(self._group)
        self._halves = [_Half(keys, group)]
        if self.overlaps and len(keys) % (2 * members) == 0:
            self._halves = [_Half(keys[: len(keys) // 2], group), _Half(keys[len(keys) // 2 :], group)]
        elif self.overlaps and len(group) > 1:
            self._halves = [_Half(keys, group[: len(group) // 2]), _Half(keys, group[len(group) // 2 :])]
        self._traded: dict[tuple[fx.Node, _Half, bool], fx.Node] = {}

    def traffic(self, trains: bool) -> tuple[float, int]:
        query, key, value = self.operands
        result = self.nbytes(query) * shape_of(value)[3] / shape_of(query)[3]
        nbytes = (self.nbytes(query) + result + self._times * self.nbytes(key, value)) * (1 - 1 / self.builder.members)
        return (1 + trains) * nbytes, (1 + trains) * (2 * len(self._halves) + 2)

    def _heads(self, half: _Half) -> Dealt:
        return Dealt(1, Deal.of(len(half.keys), self.builder.members).around(1, len(half.group)))

    def _cut(self, tensor: fx.Node, half: _Half) -> fx.Node:
        """Those heads of a tensor that a half has."""
        builder, shape = self.builder, shape_of(tensor)
        if shape[1] == len(half.keys) * len(half.group):
            return tensor
        group = shape[1] // self._key_heads
        if group == len(half.group):
            return builder.slice(tensor, 1, half.keys.start * group, half.keys.stop * group, WHOLE)
        grouped = builder.view(tensor, resized(shape, 1, self._key_heads, group), WHOLE)
        some = builder.clone(builder.slice(grouped, 2, half.group.start, half.group.stop, WHOLE), WHOLE)
        return builder.view(some, resized(shape, 1, self._key_heads * len(half.group)), WHOLE)

    def _joined(self, parts: Sequence[fx.Node]) -> fx.Node:
        """Undo `_cut`."""
        builder, shape = self.builder, shape_of(parts[0])
        if len({half.group for half in self._halves}) == 1 or len(parts) == 1:
            return builder.cat(parts, 1, WHOLE)
        grouped = [
            builder.view(part, resized(shape, 1, self._key_heads, len(half.group)), WHOLE)
            for part, half in zip(parts, self._halves)
        ]
        return builder.view(builder.cat(grouped, 2, WHOLE), resized(shape, 1, self._key_heads * self._group), WHOLE)

    def _to_heads(self, tensor: fx.Node, half: _Half, of_keys: bool = False) -> fx.Node:
        """A member's heads of a half, for all positions."""
        half, positions = (half._replace(group=range(1)), self.keys) if of_keys else (half, self.queries)
        if (tensor, half, of_keys) not in self._traded:
            part = self._cut(self._repeated(tensor) if of_keys else tensor, half)
            traded = self.builder.transfer(part, positions, self._heads(half), self.whole(part, positions))
            self._traded[tensor, half, of_keys] = traded
        return self._traded[tensor, half, of_keys]

    def _to_positions(self, tensor: fx.Node, half: _Half, of_keys: bool = False) -> fx.Node:
        heads = self._heads(half._replace(group=range(1)) if of_keys else half)
        whole = self.whole(tensor, heads, self.builder.order_of(tensor.meta["val"]))
        return self.builder.transfer(tensor, heads, self.keys if of_keys else self.queries, whole)

    def _repeated(self, tensor: fx.Node) -> fx.Node:
        if self._times == 1:
            return tensor
        builder, shape = self.builder, shape_of(tensor)
        once, repeated = (resized(shape, 1, shape[1], times) for times in (1, self._times))
        args = builder.view(tensor, once, WHOLE), list(map(builder.size, repeated))
        expanded = builder.add(aten.expand.default, args, builder.fake(tensor.meta["val"], repeated), WHOLE)
        return builder.view(builder.clone(expanded, WHOLE), resized(shape, 1, self._key_heads), WHOLE)

    def _summed(self, gradient: fx.Node) -> fx.Node:
        """The gradient of what `_repeated` was given."""
        if self._times == 1:
            return gradient
        builder, shape, heads = self.builder, shape_of(gradient), self._key_heads // self._times
        args = builder.view(gradient, resized(shape, 1, heads, self._times), WHOLE), [2]
        return builder.add(
            aten.sum.dim_IntList, args, builder.fake(gradient.meta["val"], resized(shape, 1, heads)), WHOLE
        )

    def _arguments(self, tensors: dict[str, fx.Node]) -> list[dict[str, Any]]:
        """Start all transfers to the heads, and return each half's arguments. `tensors` have the query's heads."""
        query, key, value = self.operands
        halves: list[dict[str, Any]] = [
            {"key": self._to_heads(key, half, True), "value": self._to_heads(value, half, True)}
            | {name: self._to_heads(tensor, half) for name, tensor in (tensors | {"query": query}).items()}
            for half in self._halves
        ]
        shared = self.shared | {
            "keys": Keys.ALL.value,
            "spans": self.kernels.spans(self.shared, self.queries.cut.length),
        }
        for number, (half, given) in enumerate(zip(self._halves, halves)):
            mask = [
                tensor
                if shape_of(tensor)[1:2] in ((), (1,))
                else self.builder.take(self._cut(tensor, half), self._heads(half))
                for tensor in self.shared["mask"]
            ]
            given |= shared | {"mask": mask, "seed": self.seed(number)}
        return halves

    def forward(self, call: fx.Node) -> Sequence[fx.Node]:
        with self.builder.at(call):
            made, returned = list[list[fx.Node]](), list[list[fx.Node]]()
            for half, given in zip(self._halves, self._arguments({})):
                made.append(self.kernels.forward(given))
                returned.append([self._to_positions(result, half) for result in made[-1]])
            results = list(map(self._joined, zip(*returned)))
        for half, own in zip(self._halves, made):  # backward reads them as they were made
            self._traded |= {(result, half, False): each for result, each in zip(results, own)}
        return results

    def backward(self, call: fx.Node) -> Sequence[fx.Node]:
        tensors = {name: arguments(call)[name] for name in ("gradient", "result", "logsumexp")}
        shares_keys = len({half.keys for half in self._halves}) < len(self._halves)
        with self.builder.at(call):
            for_queries, for_keys = list[fx.Node](), list[list[fx.Node]]()
            for half, given in zip(self._halves, self._arguments(tensors)):
                for_query, *terms = self.kernels.backward(given)
                for_queries.append(self._to_positions(for_query, half))
                for_keys.append(terms if shares_keys else [self._to_positions(term, half, True) for term in terms])
            if shares_keys:
                sums = (functools.reduce(self.kernels.sum, terms) for terms in zip(*for_keys))
                for_keys = [[self._to_positions(total, self._halves[0], True) for total in sums]]
            others = (self._summed(self.builder.cat(parts, 1, WHOLE)) for parts in zip(*for_keys))
            return [self._joined(for_queries), *others]
