"""Cuts a call down to its first positions, since no rank of a context group has room for a long sequence."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ...capture import Call
from ...capture.structure import unflatten
from ...ir import Plan
from ...ir.values import Sizes, evaluate

#: A sequence is validated on a member's share of its positions, but on no fewer and no more than these.
FEWEST_POSITIONS, MOST_POSITIONS = 512, 4096


def shortened(call: Call, plan: Plan, sizes: Sizes) -> tuple[Call, int] | None:
    """Return a call with its long sequences cut, and the most positions that one has left. None if it has none."""
    lengths = {evaluate(length, sizes) for length in plan.trace.lengths} if plan.trace else set()
    kept = {length: min(max(length // plan.mesh.team_size, FEWEST_POSITIONS), MOST_POSITIONS) for length in lengths}
    # Labels that the script has shifted are shorter by one.
    kept = {length + more: count + more for length, count in kept.items() for more in (-1, 1)} | kept

    def cut(tensor: Tensor) -> Tensor:
        index = tuple(slice(kept.get(size)) for size in tensor.shape)
        return tensor.detach()[index].clone().requires_grad_(tensor.requires_grad)

    long = {size for shape in call.shapes for size in shape if size > kept.get(size, size)}
    if not long:
        return None
    made = {id(tensor): cut(tensor) if long.intersection(tensor.shape) else tensor for tensor in call.tensors}
    tensors = [made[id(tensor)] for tensor in call.tensors]
    args, kwargs = unflatten(tensors, call.structure)
    return replace(call, args=args, kwargs=kwargs, tensors=tensors), max(map(kept.__getitem__, long))
