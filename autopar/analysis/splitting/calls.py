"""Follows a split of one tensor through one call, to its other operands and its results."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

from torch import Tensor, fx

from ...ir.aten import OPAQUE, aten, written
from ...ir.cuts import Cut, Split, SplitTokens, joined
from ...ir.deals import Dealt
from ...ir.placement import Owned, Partial
from ...ir.redistribution import redistribution_of
from ...ir.values import Size
from .. import einsums
from ..factors import Dims, Factor, Factors, OperandKey, Signature
from ..rules import factors_of, reads_values, rule_for
from ..tokens import MEANS, SLICES, Slot, maker_of, tensors_of

#: How a group holds a tensor that is not whole on every member.
Held = Split | Partial | SplitTokens | Dealt | Owned

_SPLITS = (
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)


class Unsplittable(Exception):
    """Raised if the members cannot each run a call on their own parts. Its text says why."""


class SplitCall(NamedTuple):
    """How a call's tensors are held when each member runs it. Those that are left out are whole.

    If the call sums over the split, only one member adds its `Factors.addend`, and a mean counts by a member's share.
    """

    operands: dict[OperandKey, Held]
    results: dict[int, Held]


class Slicing(NamedTuple):
    """A call that takes a tensor apart along a dimension, or puts one together."""

    dim: int
    size: int
    whole: Slot
    parts: dict[Slot, range]


def operands_read(call: fx.Node) -> dict[OperandKey, fx.Node]:
    """Return the tensors on whose placements a call depends."""
    if call.target is operator.getitem:
        return {}
    if not hasattr(call.target, "overloadpacket"):
        tensors = [node for node in call.all_input_nodes if isinstance(node.meta.get("val"), Tensor)]
        return {OperandKey("args", index): tensor for index, tensor in enumerate(tensors)}
    operands = Signature(call).operands
    if rule_for(call.target).einsum:  # `zeros_like` reads no values, but its result is shaped like a member's part
        return operands
    return {key: operand for key, operand in operands.items() if operand in reads_values(call)}


def readers_of(tensor: fx.Node) -> list[fx.Node]:
    """Return the nodes that depend on how a tensor is held."""
    return [user for user in tensor.users if user.op == "output" or tensor in operands_read(user).values()]


def follow(call: fx.Node, slot: Slot, split: Split) -> SplitCall:
    """Work out how all tensors of a call are held, given the split of one. Raises `Unsplittable`."""
    if moved := redistribution_of(call):
        if any(isinstance(each, Dealt) and each.dim == split.dim for each in (moved.source, moved.target)):
            raise Unsplittable("the context group deals out that dimension")
        return SplitCall(dict.fromkeys(operands_read(call), split), {0: split})
    slicing = slicing_of(call)
    if slicing and slicing.dim == split.dim:
        return follow_slicing(call, slicing, {slot: split.cut})
    return follow_factors(call, slot, split)


def follow_factors(call: fx.Node, slot: Slot, split: Split | Dealt) -> SplitCall:
    """Like `follow`, by the call's factors alone."""
    if call.target is OPAQUE:
        raise Unsplittable("a module that runs eagerly needs whole tensors")
    if written(call):
        raise Unsplittable(f"{call.target} writes over its operand")
    factors = factors_of(call)
    if factors is None:
        raise Unsplittable(f"no rule says how to split {call.target}")
    dims = factors.operands[slot] if isinstance(slot, OperandKey) else factors.results[slot]
    factor, cut = _split_factor(call, factors, dims[split.dim] if dims else (), split.cut)

    def located(dims: Dims) -> Split | Dealt | None:
        for dim, held in enumerate(dims):
            if factor in held:
                if (flattened := cut.around(*_sizes_around(factors, held, factor))) is None:
                    raise Unsplittable(f"{call.target} interleaves the parts of a fused dimension")
                return split._replace(dim=dim, cut=flattened)
        return None

    found = SplitCall({key: held for key, dims in factors.operands.items() if (held := located(dims))}, {})
    read = {maker_of(tensor)[1] for tensor in tensors_of(call)}
    keeps_books = rule_for(call.target).einsum in (einsums.attention, einsums.block_attention)
    for position, dims in enumerate(factors.results):
        if dims is not None and (held := located(dims)):
            found.results[position] = held
        elif dims is not None and factor in factors.summed:
            found.results[position] = Partial()
        elif position in read and not keeps_books:
            raise Unsplittable(f"{call.target} has a result that cannot be put together from parts")
    return found


def follow_operands(call: fx.Node, splits: dict[OperandKey, Split]) -> SplitCall:
    """Work out how all tensors of a call are held, if it is to read these operands as they are."""
    (key, split), *_ = splits.items()
    slicing = slicing_of(call)
    if slicing and all(each.dim == slicing.dim for each in splits.values()):
        return follow_slicing(call, slicing, {key: each.cut for key, each in splits.items()})
    found = follow(call, key, split)
    if any(found.operands.get(key) != split for key, split in splits.items()):
        raise Unsplittable(f"the operands of {call.target} are split in different ways")
    return found


def _split_factor(call: fx.Node, factors: Factors, held: tuple[Factor, ...], cut: Any) -> tuple[Factor, Any]:
    """Find the one factor of a dimension that a cut or a deal divides, and its own."""
    for factor in held:
        if (own := cut.within(*_sizes_around(factors, held, factor))) is None:
            continue
        is_scaled = factors.divisor is not None or (factor in factors.averaged and call.target not in MEANS)
        if factor in factors.whole or is_scaled:
            raise Unsplittable(f"{call.target} needs the whole dimension")
        return factor, own
    sizes = " x ".join(str(factors.sizes[factor]) for factor in held) or "1"
    raise Unsplittable(f"{call.target} takes the dimension as {sizes}, which {cut.members} ranks cannot share so")


def _sizes_around(factors: Factors, held: tuple[Factor, ...], factor: Factor) -> tuple[Size, Size]:
    sizes, position = [factors.sizes[each] for each in held], held.index(factor)
    return math.prod(sizes[:position]), math.prod(sizes[position + 1 :])


def slicing_of(call: fx.Node) -> Slicing | None:
    """Describe a slice, its backward, a `split` or a `cat`, if the sizes along its dimension are numbers."""
    if call.target not in (*SLICES, *_SPLITS, aten.cat.default):
        return None
    signature = Signature(call)
    operands: dict[Slot, tuple[Size, ...]] = dict(signature.shapes.items())
    results: dict[Slot, tuple[Size, ...]] = {index: shape or () for index, shape in enumerate(signature.results)}
    joins = call.target in (aten.cat.default, aten.slice_backward.default)
    wholes, parts = (results, operands) if joins else (operands, results)
    ((whole, shape),) = wholes.items()
    dim = signature.given["dim"] % len(shape)
    sizes = {slot: part[dim] for slot, part in parts.items() if part != (0,)}  # `cat` skips such an operand
    if not all(isinstance(size, int) for size in (shape[dim], *sizes.values())):
        return None
    if call.target in SLICES:
        bounds = [signature.given[name] for name in ("start", "end", "step")]
        if any(isinstance(bound, fx.Node) for bound in bounds):
            return None
        ranges = [range(shape[dim])[slice(*bounds)]]
    else:
        ranges = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))]
    return Slicing(dim, shape[dim], whole, dict(zip(sizes, ranges)))


def follow_slicing(call: fx.Node, slicing: Slicing, known: dict[Slot, Cut]) -> SplitCall:
    """Work out the cuts of a tensor and of its parts, from the cut of the tensor or from those of all parts."""
    whole = known.get(slicing.whole) or joined({slicing.parts[slot]: cut for slot, cut in known.items()}, slicing.size)
    if whole is None:
        raise Unsplittable(f"only some of the parts at {call.target} are split")
    found = SplitCall({}, {})
    for slot, cut in {slicing.whole: whole, **{slot: whole.sliced(at) for slot, at in slicing.parts.items()}}.items():
        if cut is None:
            raise Unsplittable(f"{call.target} slices across the members' parts")
        if isinstance(slot, OperandKey):
            found.operands[slot] = Split(slicing.dim, cut)
        else:
            found.results[slot] = Split(slicing.dim, cut)
    return found


def results_held(call: fx.Node, found: SplitCall) -> dict[fx.Node, Held]:
    """Return how the nodes that stand for a call's results are held."""
    tensors = [tensor for tensor in tensors_of(call) if isinstance(tensor.meta.get("val"), Tensor)]
    return {tensor: held for tensor in tensors if (held := found.results.get(maker_of(tensor)[1]))}
