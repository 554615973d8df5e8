"""Lets weights in `compute_dtype` meet the buffers that stay exact."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..torch_compat.tensors import pytree

_NEED_ONE_DTYPE = {
    *(functional.linear, functional.bilinear, functional.scaled_dot_product_attention, functional.prelu),
    *(functional.layer_norm, functional.group_norm, functional.rms_norm, functional.multi_head_attention_forward),
    *(torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum, Tensor.matmul, Tensor.__matmul__),
}


class _Reconcile(TorchFunctionMode):
    """Where an op would refuse mixed dtypes, computes it in the weights' dtype; batch norm, in its statistics'."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_ONE_DTYPE:
            found = {
                t.dtype for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_floating_point()
            }
            if len(found) > 1 and self.dtype in found:
                args, kwargs = cast_floats((args, kwargs), self.dtype)
        elif func in (functional.batch_norm, functional.instance_norm):
            statistics = args[1] if len(args) > 1 else kwargs.get("running_mean")
            if statistics is not None:
                kwargs = cast_floats(kwargs, statistics.dtype)
        return func(*args, **kwargs)


def cast_floats(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return pytree.tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def computing_in(dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if dtype is None else _Reconcile(dtype)
