"""Rewrites ops that draw a pattern into a mask as comparisons, of which any part can be computed by itself."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ...analysis.tokens import shape_of
from ...ir.aten import add_node, arguments, aten
from ...ir.region import size_node
from ...torch_compat.tracing import faking, mode_of

_HIDDEN: dict[Any, Any] = {aten.tril.default: aten.gt.Tensor, aten.triu.default: aten.lt.Tensor}
_FILLS = (aten.fill.Scalar, aten.fill.Tensor, aten.copy.default)


def open_patterns(graph: fx.Graph, masks: Collection[fx.Node]) -> None:
    """Rewrite `tril`, `triu`, `eye` and the filling of some rows or columns, among these nodes."""
    for call in [node for node in graph.nodes if node in masks]:
        if write := _WRITERS.get(call.target):
            with graph.inserting_before(call), faking(mode_of(call.meta["val"])):
                write(call, functools.partial(add_node, graph, like=call))


def _numbers(call: fx.Node, add: Any, dim: int) -> Any:
    """The numbers of the rows, for a `dim` of -2, or of the columns."""
    fake = call.meta["val"]
    numbers = add(aten.arange.default, size_node(call.graph, fake.shape[dim], call), device=fake.device)
    return numbers if dim == -1 else add(aten.unsqueeze.default, numbers, 1)


def _triangle(call: fx.Node, add: Any) -> None:
    given = arguments(call)
    diagonal = add(aten.add.Tensor, _numbers(call, add, -2), given["diagonal"])
    hidden = add(_HIDDEN[call.target], _numbers(call, add, -1), diagonal)
    call.target, call.args, call.kwargs = aten.masked_fill.Scalar, (given["self"], hidden, 0), {}


def _eye(call: fx.Node, add: Any) -> None:
    equal = add(aten.eq.Tensor, _numbers(call, add, -1), _numbers(call, add, -2))
    call.target, call.args, call.kwargs = aten._to_copy.default, (equal,), {"dtype": call.meta["val"].dtype}


def _stripe(call: fx.Node, add: Any) -> None:
    given, fake = arguments(call), call.meta["val"]
    dim, fill = given["dim"] % fake.dim() - fake.dim(), given["src"]
    if fake.dim() < 2 or dim < -2 or fill.target not in _FILLS or fill.meta["val"].dtype != fake.dtype:
        return
    if isinstance(value := fill.args[1], fx.Node) and not (hasattr(value.meta["val"], "shape") and not shape_of(value)):
        return
    numbers, bounds = _numbers(call, add, dim), [given[name] for name in given if name not in ("self", "src", "dim")]
    along = 0 if dim == -1 else -2
    marks = add(aten.zeros_like.default, numbers, dtype=torch.bool)
    part = add(aten.select.int if len(bounds) == 1 else aten.slice.Tensor, marks, along, *bounds)
    marks = add(call.target, marks, add(aten.ones_like.default, part), along, *bounds)
    target = aten.masked_fill.Tensor if isinstance(value, fx.Node) else aten.masked_fill.Scalar
    if isinstance(value, fx.Node):
        value = add(aten._to_copy.default, value, dtype=fake.dtype, device=fake.device)
    call.target, call.args, call.kwargs = target, (given["self"], marks, value), {}


_WRITERS: dict[Any, Any] = {
    **dict.fromkeys(_HIDDEN, _triangle),
    **dict.fromkeys((aten.eye.default, aten.eye.m), _eye),
    **dict.fromkeys((aten.select_scatter.default, aten.slice_scatter.default), _stripe),
}
