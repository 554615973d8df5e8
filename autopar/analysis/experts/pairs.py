"""Follows the rows of pairs through one call, to its other operands and its results."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from ...ir.aten import aten, is_number, is_random, written
from ...ir.cuts import plain
from ...ir.values import Size
from .. import einsums
from ..factors import Dims, OperandKey, Signature
from ..rows import op_name
from ..rules import factors_of, rule_for
from ..tokens import Slot, shape_of
from .indices import is_reshape


class Pairs(NamedTuple):
    """Where a tensor has its pairs: in one dimension, or in two for tokens and picks. And whether they are sorted."""

    dims: tuple[int, ...]
    is_sorted: bool


SORTED, UNSORTED = Pairs((0,), True), Pairs((0,), False)


class Unroutable(Exception):
    """Raised if a call cannot run at the experts. Its text says why."""


def is_constant(node: fx.Node) -> bool:
    """Whether a tensor is the same in every call, on every rank."""
    return (
        bool(op_name(node))
        and not is_random(node)
        and not is_number(node)
        and all(map(is_constant, node.all_input_nodes))
    )


def follow_pairs(call: fx.Node, slot: Slot, pairs: Pairs, tokens: Size, picks: int) -> dict[Slot, Pairs]:
    """Return where a call's tensors have their pairs, if it treats each by itself. Raises `Unroutable`.

    Operands that are left out are the same for all pairs of a token.
    """
    if not op_name(call) or written(call) or (factors := factors_of(call)) is None:
        raise Unroutable(f"no rule says how to cut {call.target}")
    if is_random(call):  # it must draw what the rank of the tokens would
        raise Unroutable(f"{call.target} draws at random")
    signature = Signature(call)
    if is_reshape(call) and set(pairs.dims) <= {0, len(pairs.dims) - 1}:
        other: Slot = signature.first if slot == 0 else 0
        shape = signature.shapes[signature.first] if slot == 0 else signature.result
        if not pairs.is_sorted and picks > 1 and tuple(map(plain, shape[:2])) == (tokens, picks):
            return {slot: pairs, other: Pairs((0, 1), False)}
        if shape and plain(shape[0]) == plain(tokens * picks):
            return {slot: pairs, other: Pairs((0,), pairs.is_sorted)}
        raise Unroutable(f"{call.target} regroups the pairs")
    if rule_for(call.target).einsum is einsums.elementwise or is_reshape(call):
        return _aligned(call, slot, pairs)
    known = factors.operands[slot] if isinstance(slot, OperandKey) else factors.results[slot]
    followed = [known[dim] for dim in pairs.dims] if known else []
    if not followed or any(len(each) != 1 or each[0] in factors.whole for each in followed):
        raise Unroutable(f"{call.target} mixes pairs")

    def located(dims: Dims | None) -> Pairs | None:
        found = tuple(dims.index(each) for each in followed if each in dims) if dims else ()
        if found and (len(found) < len(followed) or (found[1:] and found != (0, 1))):
            raise Unroutable(f"{call.target} tells tokens and picks apart")
        return Pairs(found, pairs.is_sorted) if found else None

    results = {position: located(dims) for position, dims in enumerate(factors.results)}
    operands = {key: located(dims) for key, dims in factors.operands.items()}
    if None in results.values() or any(
        not each and not is_constant(signature.operands[k]) for k, each in operands.items()
    ):
        raise Unroutable(f"{call.target} mixes pairs")
    slots: dict[Any, Pairs | None] = {**operands, **results}
    return {key: each for key, each in slots.items() if each}


def _aligned(call: fx.Node, slot: Slot, pairs: Pairs) -> dict[Slot, Pairs]:
    """Of a pointwise call. Its factors would leave out a dimension of size one, which one token has."""
    signature = Signature(call)
    result, known = signature.result, signature.shapes[slot] if isinstance(slot, OperandKey) else signature.result
    sizes = [result[dim] for dim in pairs.dims]
    if len(known) != len(result) or [known[dim] for dim in pairs.dims] != sizes or set(signature.results) != {result}:
        raise Unroutable(f"{call.target} repeats the pairs")
    found: dict[Slot, Pairs] = dict.fromkeys(range(len(signature.results)), pairs)
    for key, operand in signature.operands.items():
        shape = shape_of(operand)
        own = (1,) * (len(result) - len(shape)) + shape
        own_sizes = [own[dim] for dim in pairs.dims]
        if set(own_sizes) == {1} and is_constant(operand):
            continue
        if len(shape) == len(result) and own_sizes == sizes:
            found[key] = pairs
        elif len(shape) != len(result) or pairs.dims != (0, 1) or own_sizes != [sizes[0], 1]:
            raise Unroutable(f"{call.target} reads a tensor that is not the same on every rank")
    return found


def sums_picks(call: fx.Node, pairs: Pairs) -> bool:
    """Whether a call adds up each token's pairs, and nothing else."""
    if call.target is not aten.sum.dim_IntList or pairs.dims != (0, 1) or call.kwargs.get("dtype"):
        return False
    rank = len(shape_of(call.all_input_nodes[0]))
    return [dim % rank for dim in Signature(call).given["dim"] or ()] == [1] and call.meta["val"].is_floating_point()
