"""Finds the calls that show which dimension is the sequence."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import fx

from ...ir.aten import aten, origin_of, viewed
from ...ir.deals import Deal, Dealt
from ...ir.values import Role, Size
from ..factors import OperandKey
from ..splitting.calls import Unsplittable, operands_read, readers_of, results_held
from ..tokens import Slot, shape_of
from .calls import follow_positions

_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)


class Seed(NamedTuple):
    """A tensor of a call, and where it has the sequence. If it holds attention's scores, also the number of keys."""

    call: fx.Node
    slot: Slot
    dealt: Dealt
    keys: Size | None = None


def written_out_attention(graph: fx.Graph, members: int) -> Iterator[Seed]:
    """Yield the queries of each softmax over the last dimension, that follows a batch of products in its module."""
    for softmax in sorted(node for op in _SOFTMAXES for node in graph.find_nodes(op="call_function", target=op)):
        shape = shape_of(softmax)
        if len(shape) > 2 and softmax.args[1] in (-1, len(shape) - 1) and _follows_products(softmax):
            yield Seed(softmax, 0, Dealt(len(shape) - 2, Deal.of(shape[-2], members)), shape[-1])


def _follows_products(softmax: fx.Node) -> bool:
    seen, todo = set(), [softmax]
    while todo:
        node = todo.pop()
        if node.target in (aten.bmm.default, aten.baddbmm.default):
            return True
        if node not in seen and node.op == "call_function" and origin_of(node).path == origin_of(softmax).path:
            seen.add(node)
            todo += node.all_input_nodes
    return False


def inputs_by_position(graph: fx.Graph, free: Collection[fx.Node], members: int) -> Iterator[Seed]:
    """Yield the second dimension of lookups by `[rows, length]`, and of inputs of `[rows, length, features]`.

    An input is followed to the first calls that are not `free`.
    """
    for lookup in graph.find_nodes(op="call_function", target=aten.embedding.default):
        if len(shape := shape_of(lookup)) == 3:
            yield Seed(lookup, 0, Dealt(1, Deal.of(shape[1], members)))
    for node in graph.find_nodes(op="placeholder"):
        if node.meta["value"].role is Role.INPUT and len(shape := shape_of(node)) == 3:
            dealt = Dealt(1, Deal.of(shape[1], members))
            yield Seed(node, 0, dealt)  # it is a sequence even if it cannot be followed, as with one position
            yield from _first_readers(node, dealt, free, set())


def _first_readers(tensor: fx.Node, dealt: Dealt, free: Collection[fx.Node], seen: set[fx.Node]) -> Iterator[Seed]:
    for reader in readers_of(tensor):
        if reader.op == "output" or reader in seen:
            continue
        seen.add(reader)
        key: OperandKey = next(key for key, operand in operands_read(reader).items() if operand is tensor)
        if reader not in free and viewed(reader) is None:
            yield Seed(reader, key, dealt)
            continue
        try:
            found = follow_positions(reader, key, dealt)
        except Unsplittable:
            continue
        for result, held in results_held(reader, found).items():
            if isinstance(held, Dealt):
                yield from _first_readers(result, held, free, seen)
