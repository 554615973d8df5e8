"""Follows the tokens of a matrix product through the ops on its result, by their factors.

A tensor is *wide* if it has more elements for each token than the product's input has.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from ..ir.aten import arguments, aten, has_effect, is_number, viewed
from ..ir.loops import Tokens, Window, in_chunks
from ..ir.values import Size, size_of
from . import einsums
from .einsums import ratio
from .factors import Dims, Factor, Factors, OperandKey, Signature
from .rules import factors_of, rule_for

PRODUCTS = (aten.mm.default, aten.addmm.default)
#: The ops that fill a new tensor of a given size, and the value if no argument gives it.
FILLS: dict[Any, int | None] = {
    **dict.fromkeys((aten.new_zeros.default, aten.zeros.default), 0),
    **dict.fromkeys((aten.new_ones.default, aten.ones.default), 1),
    **dict.fromkeys((aten.new_full.default, aten.full.default)),
}
SLICES = (aten.slice.Tensor, aten.slice_backward.default)
SUMS = (aten.sum.default, aten.sum.dim_IntList)
LOOKUPS = (aten.index.Tensor, aten.index_put.default)
#: These reduce over tokens otherwise than by a sum, and are rewritten before they run in chunks.
MEANS = (aten.mean.default, aten.mean.dim)
CLASS_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)

#: One of a call's tensors: an operand, or a result by its position.
Slot = OperandKey | int


class Unchunkable(Exception):
    """Raised if some ops cannot run in chunks of tokens. Its text says why."""


class TokenCut(NamedTuple):
    """Where the tensors of one call have their tokens. Other operands stay whole, and other results are sums."""

    operands: dict[OperandKey, Tokens]
    results: dict[int, Tokens]


def shape_of(node: fx.Node) -> tuple[Size, ...]:
    return tuple(map(size_of, node.meta["val"].shape))


def maker_of(tensor: fx.Node) -> tuple[fx.Node, int]:
    """The call that makes a tensor, and the tensor's position among its results."""
    args: Any = tensor.args
    return (args[0], args[1]) if tensor.target is operator.getitem else (tensor, 0)


def tensors_of(call: fx.Node) -> list[fx.Node]:
    """The nodes that stand for a call's results."""
    return list(call.users) if isinstance(call.meta["val"], list | tuple) else [call]


class TokenAnalysis:
    """Finds the calls that make or read a product's wide tensors. Raises `Unchunkable` if one of them mixes tokens."""

    def __init__(self, product: fx.Node) -> None:
        self.product = product
        self.count, self.width = shape_of(product)
        self.narrow = shape_of(product.all_input_nodes[-1])[0]
        self.cuts: dict[fx.Node, TokenCut] = {}
        todo: list[tuple[fx.Node, Slot, Tokens]] = [(product, 0, Tokens((0,)))]
        while todo:
            call, slot, tokens = todo.pop()
            if call in self.cuts:
                continue
            try:
                self.cuts[call] = cut_of(call, slot, tokens)
            except Unchunkable:
                if isinstance(slot, OperandKey):
                    raise
                continue  # an operand that is made whole can still be read in chunks
            todo += self._neighbours(call)

    def _neighbours(self, call: fx.Node) -> Iterator[tuple[fx.Node, Slot, Tokens]]:
        operands = Signature(call).operands
        for key, tokens in self.cuts[call].operands.items():
            if operands[key].op == "call_function" and self._exceeds(operands[key], tokens):
                yield *maker_of(operands[key]), tokens
        for tensor in filter(self.is_wide, tensors_of(call)):
            for user in tensor.users:
                if user.op != "output" and user.target not in FILLS:
                    yield user, _key_of(tensor, user), self.cuts[call].results[maker_of(tensor)[1]]

    def _exceeds(self, tensor: fx.Node, tokens: Tokens) -> bool:
        width = math.prod(size for dim, size in enumerate(shape_of(tensor)) if dim not in tokens.dims)
        if not isinstance(width, int):
            raise Unchunkable(f"the width of {tensor} varies")
        return bool(width > self.narrow)

    def tokens_of(self, tensor: fx.Node) -> Tokens | None:
        """Where a result of one of the calls has its tokens. None for a sum, and for any other node."""
        call, position = maker_of(tensor)
        is_tensor = isinstance(tensor.meta.get("val"), Tensor)
        return self.cuts[call].results.get(position) if is_tensor and call in self.cuts else None

    def is_wide(self, tensor: fx.Node) -> bool:
        """Whether one of the calls makes this tensor, and it is wide or views one that is."""
        if (tokens := self.tokens_of(tensor)) is None:
            return False
        source = viewed(maker_of(tensor)[0])
        return self._exceeds(tensor, tokens) or (source is not None and self.is_wide(source))

    def closed(self, calls: Collection[fx.Node]) -> list[fx.Node]:
        """These calls and the narrow ones that lead from one of them to another, in the graph's order."""
        given, span = set(calls), nodes_between(min(calls), max(calls))
        later, earlier = set(given), set(given)
        for node in span:
            if not later.isdisjoint(node.all_input_nodes):
                later.add(node)
        for node in reversed(span):
            if node in earlier:
                earlier.update(node.all_input_nodes)
        found = [node for node in span if node in later and node in earlier and node.target is not operator.getitem]
        for call in (call for call in found if call not in self.cuts):
            source = next(source for source in call.all_input_nodes if source in later)
            if (tokens := self.tokens_of(source)) is None:
                raise Unchunkable(f"{call} needs a sum over all tokens")
            self.cuts[call] = cut_of(call, _key_of(source, call), tokens)
        return found


def nodes_between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """A graph's nodes from one to another, with both."""
    nodes = [first]
    while nodes[-1] is not last:
        nodes.append(nodes[-1].next)
    return nodes


def _key_of(operand: fx.Node, call: fx.Node) -> OperandKey:
    _require_plain(call)
    return next(key for key, node in Signature(call).operands.items() if node is operand)


def _require_plain(call: fx.Node) -> None:
    if getattr(call.target, "namespace", None) != "aten" or has_effect(call) or is_number(call):
        name = "the loop of another product" if call.target is in_chunks else call.target
        raise Unchunkable(f"{name} must run once, on all tokens")


def cut_of(call: fx.Node, slot: Slot, tokens: Tokens) -> TokenCut:
    """Where all tensors of a call have their tokens, given those of one."""
    _require_plain(call)
    if call.target in FILLS:
        return TokenCut({}, {0: tokens})
    if call.target in SLICES and sliced_dim(call) in tokens.dims:
        return _cut_of_slice(call, slot, tokens)
    factors = _by_own_row(call) if looks_up_own_rows(call) else factors_of(call)
    if factors is None:
        raise Unchunkable(f"no rule says how to cut {call.target}")
    return locate_tokens(call, factors, slot, tokens)


def locate_tokens(call: fx.Node, factors: Factors, slot: Slot, tokens: Tokens) -> TokenCut:
    """Follow the tokens of one of a call's tensors through its factors."""
    if (known := factors.results[slot] if type(slot) is int else factors.operands[slot]) is None:  # type: ignore[index]
        raise Unchunkable(f"no rule says how to cut {call.target}")
    followed = [factor for dim in tokens.dims for factor in known[dim]]
    if not all(known[dim] for dim in tokens.dims) or not factors.whole.isdisjoint(followed):
        raise Unchunkable(f"{call.target} mixes tokens")
    if not factors.averaged.isdisjoint(followed) and call.target not in MEANS and not is_plain_loss(call):
        raise Unchunkable(f"{call.target} divides by the number of tokens")

    def located(dims: Dims) -> Tokens | None:
        holders = [dim for dim, held in enumerate(dims) if any(factor in followed for factor in held)]
        holders.sort(key=lambda dim: min(followed.index(factor) for factor in dims[dim] if factor in followed))
        if holders and [factor for dim in holders for factor in dims[dim]] != followed:
            raise Unchunkable(f"{call.target} tells the tokens' dimensions apart")
        return Tokens(tuple(holders), tokens.window) if holders else None

    cut = TokenCut({key: found for key, dims in factors.operands.items() if (found := located(dims))}, {})
    for position, dims in enumerate(factors.results):
        if dims is not None and (found := located(dims)):
            cut.results[position] = found
            continue
        is_sum = dims is not None and factors.summed.issuperset(followed) and factors.addend is None
        is_read = any(maker_of(tensor)[1] == position for tensor in tensors_of(call))
        if is_read and not is_sum and call.target not in CLASS_LOSSES:
            raise Unchunkable(f"{call.target} is no plain sum over tokens")
    return cut


def is_plain_loss(call: fx.Node) -> bool:
    """Whether this is an elementwise loss or its backward, in a type that a division first cannot underflow."""
    is_loss = rule_for(call.target).einsum in (einsums.loss, einsums.loss_backward)
    return is_loss and call.meta["val"].dtype.itemsize >= 4


def sliced_dim(call: fx.Node) -> int:
    return int(arguments(call)["dim"] % len(shape_of(call)))


def _cut_of_slice(call: fx.Node, slot: Slot, tokens: Tokens) -> TokenCut:
    """A slice of some tokens leads into a window, and its backward leads out."""
    ((key, operand),) = Signature(call).operands.items()
    given, dim, narrows = arguments(call), sliced_dim(call), call.target is aten.slice.Tensor
    whole, part = (shape_of(operand), shape_of(call)) if narrows else (shape_of(call), shape_of(operand))
    if ratio(part[dim], whole[dim]) == 1:
        return TokenCut({key: tokens}, {0: tokens})
    start = size_of(given["start"].meta["val"]) if isinstance(given["start"], fx.Node) else given["start"] or 0
    inner = math.prod(whole[minor] for minor in tokens.dims[tokens.dims.index(dim) + 1 :])
    window = Window(*map(_expanded, (whole[dim], inner, start, part[dim])))
    everything, some = Tokens(tokens.dims), Tokens(tokens.dims, window)
    cut = TokenCut({key: everything}, {0: some}) if narrows else TokenCut({key: some}, {0: everything})
    if given["step"] != 1 or part[dim] in (0, 1) or tokens != (cut.results[0] if slot == 0 else cut.operands[key]):
        raise Unchunkable(f"{call.target} takes tokens that are no one window")
    return cut


def _expanded(size: Size) -> Size:
    return size if isinstance(size, int) else sympy.expand(size)


def looks_up_own_rows(call: fx.Node) -> bool:
    """Whether a call is `matrix[arange(rows), columns]`, or a write to those elements."""
    if call.target not in LOOKUPS or len(indices := arguments(call)["indices"]) != 2 or None in indices:
        return False
    table, (rows, columns) = call.all_input_nodes[0], indices
    counts = getattr(rows.target, "overloadpacket", None) is aten.arange and len(shape_of(table)) == 2
    if not counts or (arguments(rows).get("start", 0), arguments(rows).get("step", 1)) != (0, 1):
        return False
    others = [shape_of(node) for node in call.all_input_nodes[1:]]
    alike = all(len(shape) == 1 and ratio(shape[0], shape_of(table)[0]) == 1 for shape in others)
    return alike and columns.meta["val"].dtype == rows.meta["val"].dtype


def _by_own_row(call: fx.Node) -> Factors:
    signature = Signature(call)
    labels = {key: ["row", None][: len(shape)] for key, shape in signature.shapes.items()}
    result: list[Factor | None] = ["row", None]
    return replace(signature.einsum(labels, [result[: len(signature.result)]]), size_arguments={})
