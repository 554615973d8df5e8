"""Builds the bodies of regions, once for all regions that run the same ops on the same types."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from ..torch_compat.symbols import SYMBOLIC, expression_of
from .region import separate_gradients
from .simplify import simplify
from .values import Role, Value, size_of


class Bodies:
    """The bodies made so far. One that is shared names the operands and the origins of the first region to have it.

    Unless it `shares`, each region gets a body of its own, which a plugin may then rewrite.
    """

    def __init__(self, shares: bool) -> None:
        self._shares = shares
        self._known: dict[Hashable, fx.Graph] = {}
        self._types: dict[int, tuple[Any, int]] = {}  # by the id of a fake result, which equal layers share
        self._numbers: dict[object, int] = {}  # for each type

    def get(
        self,
        operands: Sequence[tuple[fx.Node, Value]],
        nodes: Sequence[fx.Node],
        results: Sequence[tuple[fx.Node, Value]],
        tangents: frozenset[int],
    ) -> fx.Graph:
        """The body for these nodes. It also computes what they read that is neither among them nor an operand."""
        positions = {node: position for position, (node, _) in enumerate(operands)}
        for node in nodes:
            _place(node, positions)
        ops = list(positions)[len(operands) :]
        if not self._shares:
            return _build(operands, ops, results)
        key = (
            tangents,
            *[(value.role, value.role is Role.SIZE and value.name, self._type(node)) for node, value in operands],
            *[self._describe(node, positions) for node in ops],
            *[(positions[node], value.role) for node, value in results],
        )
        if (body := self._known.get(key)) is None:
            body = self._known[key] = _build(operands, ops, results)
        return body

    def _describe(self, node: fx.Node, positions: dict[fx.Node, int]) -> Hashable:
        """All that a later pass may read of a node. Constants count by their text, since `1 == 1.0 == True`."""
        arguments = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda item: positions[item] if type(item) is fx.Node else repr(item)
        )
        origin = node.meta.get("origin")
        return node.target, str(arguments), self._type(node), origin and (origin.fused, origin.completes)

    def _type(self, node: fx.Node) -> int:
        fake = node.meta.get("val")
        if (known := self._types.get(id(fake))) is None:
            known = self._types[id(fake)] = fake, self._numbers.setdefault(_type_of(fake), len(self._numbers))
        return known[1]


def _type_of(fake: Any) -> object:
    if isinstance(fake, list | tuple):
        return tuple(map(_type_of, fake))
    if isinstance(fake, torch.Tensor) and fake.layout is torch.strided:
        sizes = map(size_of, (*fake.shape, *fake.stride(), fake.storage_offset()))
        return fake.dtype, fake.device, fake.is_conj(), fake.is_neg(), *sizes
    if isinstance(fake, SYMBOLIC):
        return type(fake), expression_of(fake)
    return repr(fake) if isinstance(fake, int | float | None) else id(fake)


def _place(node: fx.Node, positions: dict[fx.Node, int]) -> None:
    if node not in positions:
        for source in node.all_input_nodes:
            _place(source, positions)
        positions[node] = len(positions)


def _build(
    operands: Sequence[tuple[fx.Node, Value]], ops: Sequence[fx.Node], results: Sequence[tuple[fx.Node, Value]]
) -> fx.Graph:
    """Copy nodes into a graph of their own. Names depend on positions alone, so that equal layers give equal text."""
    body, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for position, (node, value) in enumerate(operands):
        copies[node] = body.placeholder(f"operand_{position}")
        copies[node].meta.update(val=node.meta["val"], value=value)
    for node in ops:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = body.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        copies[node].meta.update(val=node.meta.get("val"), origin=node.meta.get("origin"))
    body.output(tuple(copies[node] for node, _ in results))
    simplify(body)
    separate_gradients(body, tuple(value for _, value in results))
    return body
