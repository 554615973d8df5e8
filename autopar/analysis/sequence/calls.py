"""Follows the positions of one tensor through one call, to its other operands and its results."""

from __future__ import annotations

from typing import Any

import sympy
from torch import fx

from ...ir.aten import OPAQUE, arguments, aten, written
from ...ir.deals import Deal, Dealt
from ...ir.placement import Partial
from ...ir.values import Size, size_of
from .. import einsums
from ..factors import OperandKey, Signature
from ..rules import factors_of, rule_for
from ..splitting.calls import SplitCall, Unsplittable, follow_factors
from ..tokens import FILLS, MEANS, SLICES, Slot, shape_of, sliced_dim


def is_attention(call: fx.Node) -> bool:
    return call.op == "call_function" and rule_for(call.target).einsum in (einsums.attention, einsums.block_attention)


def follow_positions(call: fx.Node, slot: Slot, dealt: Dealt) -> SplitCall:
    """Work out how all tensors of a call are held, given where one has its positions. Raises `Unsplittable`."""
    if call.target in FILLS:
        return SplitCall({}, {0: dealt})
    if call.target is OPAQUE:
        raise Unsplittable("it runs eagerly")
    if written(call) or factors_of(call) is None:
        raise Unsplittable(f"{call.target} may mix positions")
    if is_attention(call):  # along its heads, say
        raise Unsplittable(f"{call.target} cannot take a member without positions")
    if dealt.cut.count == 1:  # such a dimension could be broadcast
        raise Unsplittable(f"{call.target} has one position")
    if call.target in SLICES and sliced_dim(call) == dealt.dim:
        return _follow_slice(call, slot, dealt)
    try:
        found = follow_factors(call, slot, dealt)
    except Unsplittable:
        raise Unsplittable(f"{call.target} mixes positions") from None
    if OperandKey("weight") in found.operands or (call.target in MEANS and found.results[0] == Partial()):
        raise Unsplittable(f"{call.target} mixes positions")
    return found


def _follow_slice(call: fx.Node, slot: Slot, dealt: Dealt) -> SplitCall:
    """A slice of some positions, as of all but the last, leaves each member its own. Its backward undoes that."""
    ((key, operand),) = Signature(call).operands.items()
    (dim, deal), narrows = dealt, call.target is aten.slice.Tensor
    longer, shorter = (shape_of(each)[dim] for each in ((operand, call) if narrows else (call, operand)))
    if sympy.expand(longer - shorter) == 0:
        return SplitCall({key: dealt}, {0: dealt})
    start = _start_of(arguments(call)["start"], longer)
    if start is None or arguments(call)["step"] != 1 or (deal.outer, deal.inner) != (1, 1) or shorter in (0, 1):
        raise Unsplittable(f"{call.target} picks positions")
    goes_forward = isinstance(slot, OperandKey)
    if goes_forward == narrows:
        other = deal.window(start, shorter)
    elif not _lies_within(other := deal.window(-start, longer)):
        raise Unsplittable(f"{call.target} adds positions")
    read, made = (deal, other) if goes_forward else (other, deal)
    return SplitCall({key: Dealt(dim, read)}, {0: Dealt(dim, made)})


def _start_of(given: Any, size: Size) -> Size | None:
    start = sympy.sympify(size_of(given.meta["val"]) if isinstance(given, fx.Node) else given or 0)
    return start if start.is_nonnegative else sympy.Max(0, size + start) if start.is_negative else None


def _lies_within(deal: Deal) -> bool:
    margins = deal.start, deal.length - deal.start - deal.count
    return all(sympy.expand(margin).is_nonnegative for margin in margins)
