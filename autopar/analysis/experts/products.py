"""Recognises grouped products, in which each expert's matrix multiplies a run of the rows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...ir.aten import arguments
from ...ir.cuts import plain
from ...ir.values import Size
from ..factors import OperandKey, Signature
from ..tokens import Slot, maker_of, shape_of
from .indices import source_of
from .pairs import SORTED, Pairs, Unroutable, follow_pairs

_KERNEL = "aten::_grouped_mm"
_BOTH_GRADIENTS = "transformers::grouped_mm_fallback_backward"
#: The first two operands of each are the matrices.
_PRODUCTS = (_KERNEL, "autopar::grouped_mm", "transformers::grouped_mm_fallback", _BOTH_GRADIENTS)


def _name_of(node: fx.Node) -> str:
    return node.target.name() if hasattr(node.target, "overloadpacket") else ""  # type: ignore[union-attr]


def products_by_layer(graph: fx.Graph) -> list[list[fx.Node]]:
    """Return the grouped products that have offsets, in a list for each tensor of those and number of rows."""
    found: dict[tuple[fx.Node, Size], list[fx.Node]] = {}
    for node in graph.nodes:
        if _name_of(node) in _PRODUCTS and arguments(node)["offs"] is not None:
            rows: Size = 0
            with contextlib.suppress(Unroutable):
                rows = pairs_in(node)
            found.setdefault((source_of(offsets_of(node)), rows), []).append(node)
    return list(found.values())


def offsets_of(product: fx.Node) -> fx.Node:
    """Where each expert's rows end."""
    offsets: fx.Node = arguments(product)["offs"]
    return offsets


def suits_kernel(product: fx.Node) -> bool:
    """Whether a product is one call of a kernel that reads its offsets on the device."""
    return _name_of(product) == _KERNEL and product.meta["val"].dtype is torch.bfloat16


def product_slots(call: fx.Node) -> dict[Slot, Pairs | None]:
    """Where the tensors of a grouped product have their pairs. None is for one with a matrix for each expert."""
    signature, columns = Signature(call), Pairs((1,), True)
    left, right, *others = (key for key in signature.shapes if key.argument != "offs")
    if _name_of(call) == _BOTH_GRADIENTS:
        return {left: SORTED, right: None, others[0]: SORTED, 0: SORTED, 1: None}
    by_ranks = {(2, 3): (SORTED, None, SORTED), (3, 2): (None, columns, columns), (2, 2): (columns, SORTED, None)}
    ranks = len(signature.shapes[left]), len(signature.shapes[right])
    if others or ranks not in by_ranks or call.meta["val"].dtype != signature.operands[left].meta["val"].dtype:
        raise Unroutable(f"{call.target} has a bias, another dtype for its result, or matrices on both sides")
    return dict(zip((left, right, 0), by_ranks[ranks]))


def _rows_read(call: fx.Node, slots: dict[Slot, Any]) -> list[tuple[fx.Node, Pairs]]:
    operands = Signature(call).operands
    return [(operands[key], pairs) for key, pairs in slots.items() if isinstance(key, OperandKey) and pairs]


def pairs_in(product: fx.Node) -> Size:
    """The number of rows that a product shares out among the experts."""
    (rows, pairs), *_ = _rows_read(product, product_slots(product))
    return plain(shape_of(rows)[pairs.dims[0]])


def before_products(products: Sequence[fx.Node], pairs: Size) -> set[fx.Node]:
    """Return the calls that lead to these products, and treat each of so many rows by itself all the way."""
    found, todo = set(), [read for product in products for read in _rows_read(product, product_slots(product))]
    while todo:
        tensor, located = todo.pop()
        call, position = maker_of(tensor)
        if call not in found and call.op == "call_function":
            with contextlib.suppress(Unroutable):
                todo += _rows_read(call, follow_pairs(call, position, located, pairs, 1))
                found.add(call)
    return found
