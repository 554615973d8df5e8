"""A grouped product that can be traced in any dtype, and that takes any number of rows, none too."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from ..ir.aten import aten

_ALIGNMENT = 16  # bytes


@torch.library.custom_op("autopar::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    """`torch._grouped_mm` with offsets. If they lie on the host, it multiplies group by group."""
    if not (left.numel() and right.numel()):
        return _like_product(left, right, offs).zero_()
    if not offs.is_cpu:
        product: Tensor = aten._grouped_mm(_aligned(left), _aligned(right), offs)
        return product.contiguous()
    result, ends = _like_product(left, right, offs), offs.tolist()
    for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if right.dim() == 3:
            torch.mm(left[rows], right[group], out=result[rows])
        elif left.dim() == 3:
            result[:, rows] = left[group] @ right[:, rows]
        else:
            torch.mm(left[:, rows], right[rows], out=result[group])
    if left.dim() != right.dim():
        result.narrow(left.dim() - 2, ends[-1], result.shape[left.dim() - 2] - ends[-1]).zero_()
    return result


def _aligned(matrices: Tensor) -> Tensor:
    """The same values, laid out as the kernel needs them: by rows or by columns, each at an aligned address."""
    unit, strides = _ALIGNMENT // matrices.itemsize, matrices.stride()
    if (
        1 in strides[-2:]
        and all(stride and stride % unit == 0 for stride in strides if stride != 1)
        and max(strides[-2:]) > 1
    ):
        return matrices
    width = matrices.shape[-1]
    return matrices.new_empty(*matrices.shape[:-1], -(-width // unit) * unit)[..., :width].copy_(matrices)


@grouped_mm.register_fake
def _like_product(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    groups = offs.shape if left.dim() == right.dim() else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offs = ctx.saved_tensors
    for_left, for_right, _ = ctx.needs_input_grad
    return (
        grouped_mm(gradient, right.mT, offs) if for_left else None,
        grouped_mm(left.mT, gradient, offs) if for_right else None,
        None,
    )


grouped_mm.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
GROUPED_MM = torch.ops.autopar.grouped_mm.default
