"""What the passes that cut a sum into terms have in common."""

from __future__ import annotations

import functools

import torch
from torch import fx

from ...ir.aten import add_node, aten


def total_weight(targets: fx.Node, classes: fx.Node | None, ignored: int, dtype: torch.dtype, like: fx.Node) -> fx.Node:
    """Add the ops for what `nll_loss` divides its mean by. `classes` has the weight of each class."""
    add = functools.partial(add_node, like.graph, like=like)
    weights = counted = add(aten.ne.Scalar, targets, ignored)
    if classes is not None:
        valid = add(aten._to_copy.default, add(aten.mul.Tensor, targets, counted), dtype=torch.int64)
        weights = add(aten.mul.Tensor, add(aten.index.Tensor, classes, [valid]), counted)
    return add(aten.sum.default, weights, dtype=dtype)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which many terms of this one are added up."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    """Add a conversion of a tensor, unless it has this type already."""
    same = node.meta["val"].dtype == dtype
    return node if same else add_node(node.graph, aten._to_copy.default, node, dtype=dtype, like=node)
