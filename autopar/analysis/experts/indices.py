"""Proves how a model has sorted its pairs of a token and an expert, and says what each of its indices then means."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import fx

from ...ir.aten import arguments, aten, completed_output
from ...ir.cuts import plain
from ...ir.values import Size
from .. import einsums
from ..einsums import ratio
from ..linearity import is_zero
from ..rows import op_name
from ..rules import rule_for
from ..tokens import SLICES, maker_of, shape_of

_INDEX_TYPES = (torch.int32, torch.int64)


class Meaning(Enum):
    """What a vector has for each pair. Pairs lie by token, as the router has made them, or sorted by expert."""

    ORDER = auto()  # for each sorted pair, its place among the unsorted ones
    INVERSE = auto()  # and the other way round
    TOKEN = auto()  # for each sorted pair
    EXPERT = auto()  # for each sorted pair


class RowAccess(NamedTuple):
    """A call that reads the rows of a table at an index, or that writes or adds values there."""

    table: fx.Node
    indices: fx.Node  # a vector, or a column
    values: fx.Node | None = None
    adds: bool = False


def is_reshape(call: fx.Node) -> bool:
    """Whether a call leaves all elements of its operand as they are, in their order."""
    if call.op != "call_function" or call.target is aten.view.dtype or completed_output(call) is not None:
        return False
    if call.target in (*SLICES, aten.expand.default):
        return shape_of(call) == shape_of(call.all_input_nodes[0])
    is_copy = call.target in (aten.alias.default, aten.clone.default, aten.unsqueeze.default)
    return is_copy or rule_for(call.target).einsum is einsums.reshaped


def source_of(numbers: fx.Node) -> fx.Node:
    """Go back through the calls that leave small whole numbers as they are, in their order."""
    exact = (*_INDEX_TYPES, torch.float32, torch.float64)
    while is_reshape(numbers) or (numbers.target is aten._to_copy.default and numbers.meta["val"].dtype in exact):
        numbers = numbers.all_input_nodes[0]
    return numbers


def picks_of(experts: fx.Node) -> tuple[int, Size] | None:
    """If these are places in the last dimension of some scores: how many each row of those has, and their length."""
    node, count = source_of(experts), None
    if node.target is aten.slice.Tensor and arguments(node)["dim"] in (-1, len(shape_of(node)) - 1):
        node, count = node.all_input_nodes[0], shape_of(node)[-1]
    call, position = maker_of(node)
    name = op_name(call)
    if (name, position) not in (("topk", 1), ("sort", 1), ("max", 1), ("argmax", 0)):
        return None
    scores = shape_of(call.all_input_nodes[0])
    if len(scores) < 2 or arguments(call)["dim"] not in (-1, len(scores) - 1):
        return None
    count = (count or shape_of(node)[-1]) if name in ("topk", "sort") else 1 if count is None else None
    return (count, scores[-1]) if isinstance(count, int) else None


def unsorted(experts: fx.Node) -> fx.Node:
    """The experts before a vector of them was sorted, if it was."""
    call, position = maker_of(node := source_of(experts))
    return source_of(call.all_input_nodes[0]) if _sorts(call) and position == 0 else node


def _sorts(call: fx.Node) -> bool:
    return op_name(call) == "sort" and len(shape_of(call.all_input_nodes[0])) == 1 and not arguments(call)["descending"]


def access_of(call: fx.Node) -> RowAccess | None:
    """Describe a call, if it takes or puts whole rows."""
    name = op_name(call)
    given: Any = arguments(call) if name else {}
    if name == "embedding":
        access = RowAccess(given["weight"], given["indices"])
    elif name in ("index", "index_put") and given["indices"][0] and not any(given["indices"][1:]):
        access = RowAccess(given["self"], given["indices"][0], given.get("values"), bool(given.get("accumulate")))
    elif name in ("index_select", "index_copy", "index_add") and given["dim"] == 0 and given.get("alpha", 1) == 1:
        access = RowAccess(given["self"], given["index"], given.get("source"), name == "index_add")
    elif call.target in (aten.gather.default, aten.scatter.src, aten.scatter_add.default) and given["dim"] == 0:
        if shape_of(given["index"])[1:] != shape_of(given["self"])[1:]:
            return None
        access = RowAccess(given["self"], _column(given["index"]), given.get("src"), name == "scatter_add")
    else:
        return None
    table, indices, values, _ = access
    rows = (*shape_of(indices)[:1], *shape_of(table)[1:])
    if not shape_of(indices) or set(shape_of(indices)[1:]) - {1} or indices.meta["val"].dtype not in _INDEX_TYPES:
        return None
    return access if shape_of(values or call) == rows else None


def _column(index: fx.Node) -> fx.Node:
    """The column that has been repeated across each row of an index, or else that index."""
    while set(shape_of(index)[1:]) - {1} and index.target in (aten.expand.default, aten.repeat.default):
        source = index.all_input_nodes[0]
        if len(shape_of(source)) != len(shape_of(index)) or shape_of(source)[0] != shape_of(index)[0]:
            break
        index = source
    return index


class Sorting(NamedTuple):
    """How a layer's rows are sorted, where its offsets count the very experts that the router has picked."""

    picked: fx.Node  # each token's experts, in any shape
    tokens: Size
    picks: int

    @staticmethod
    def of(offsets: fx.Node) -> Sorting | None:
        (experts,), ends = shape_of(offsets), source_of(offsets)
        if op_name(ends) != "cumsum" or len(shape_of(ends)) != 1:
            return None
        if (counted := _counted(source_of(ends.all_input_nodes[0]), experts)) is None:
            return None
        picked = unsorted(counted)
        if (found := picks_of(picked)) is None or not isinstance(found[1], int) or found[1] > experts:
            return None
        return Sorting(picked, plain(ratio(math.prod(shape_of(picked)), found[0])), found[0])

    def meaning(self, indices: fx.Node) -> Meaning | None:
        """What a vector stands for. Two sorts may break ties differently, so only one may be in use: see `sort_of`."""
        call, position = maker_of(node := source_of(indices))
        if _sorts(call) and source_of(call.all_input_nodes[0]) is self.picked:
            return Meaning.ORDER if position else Meaning.EXPERT
        if _sorts(call) and position and self.meaning(call.all_input_nodes[0]) is Meaning.ORDER:
            return Meaning.INVERSE
        if _divisor_of(node) == self.picks and self.meaning(node.all_input_nodes[0]) is Meaning.ORDER:
            return Meaning.TOKEN
        if (access := access_of(node)) is None or self.meaning(access.indices) is not Meaning.ORDER:
            return None
        if access.values is not None:
            return Meaning.INVERSE if not access.adds and _counts_up(source_of(access.values)) else None
        if source_of(access.table) is self.picked:
            return Meaning.EXPERT
        return Meaning.TOKEN if self._numbers_tokens(source_of(access.table)) else None

    def sort_of(self, indices: fx.Node) -> fx.Node:
        """The sort of the picks that a vector with a meaning comes from."""
        call = maker_of(source_of(indices))[0]
        if _sorts(call) and source_of(call.all_input_nodes[0]) is self.picked:
            return call
        return self.sort_of(access.indices if (access := access_of(call)) else call.all_input_nodes[0])

    def _numbers_tokens(self, node: fx.Node) -> bool:
        """Whether a tensor has, for each unsorted pair, its token's number."""
        if _divisor_of(node) == self.picks:
            return _counts_up(source_of(node.all_input_nodes[0]))
        if node.target in (aten.expand.default, aten.repeat.default) and shape_of(node) == (self.tokens, self.picks):
            return shape_of(node.all_input_nodes[0]) == (self.tokens, 1) and _counts_up(
                source_of(node.all_input_nodes[0])
            )
        return self.picks == 1 and _counts_up(node)


def _counts_up(node: fx.Node) -> bool:
    return op_name(node) == "arange" and (arguments(node).get("start", 0), arguments(node).get("step", 1)) == (0, 1)


def _divisor_of(call: fx.Node) -> Any:
    name = op_name(call)
    rounds = name == "floor_divide" or (name == "div" and arguments(call).get("rounding_mode") in ("floor", "trunc"))
    return call.args[1] if rounds else None


def _counted(counts: fx.Node, experts: Size) -> fx.Node | None:
    """The tensor of which a vector counts how often it has each of so many experts."""
    name = op_name(counts)
    given: Any = arguments(counts) if name else {}
    if name == "histc":
        return (
            given["self"]
            if (given["bins"], given["min"]) == (experts, 0) and given["max"] in (experts - 1, experts)
            else None
        )
    if (access := access_of(counts)) and access.adds and is_zero(access.table) and access.values:
        return access.indices if op_name(source_of(access.values)) in ("ones", "ones_like", "new_ones") else None
    if (
        name != "sum"
        or op_name(equal := source_of(given["self"])) != "eq"
        or shape_of(given["self"])[-1:] != (experts,)
    ):
        return None
    for column, row in (equal.all_input_nodes, equal.all_input_nodes[::-1]) if len(equal.all_input_nodes) == 2 else ():
        has_all = (
            shape_of(row)[-1:] == (experts,) and _counts_up(source_of(row)) and shape_of(source_of(row)) == (experts,)
        )
        if has_all and shape_of(column)[-1:] == (1,):
            return column
    return None
