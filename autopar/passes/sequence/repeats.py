"""Finds key heads that a model repeats for attention, so that they can travel before that."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import fx

from ...analysis import einsums
from ...analysis.einsums import ratio
from ...analysis.rules import rule_for
from ...analysis.tokens import shape_of
from ...ir.aten import arguments, aten, completed_output

_PRECISE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Repeat(NamedTuple):
    """A tensor whose elements make up the heads before they are repeated, and how often each is."""

    source: fx.Node
    times: int


def repeat_in(key: fx.Node) -> Repeat | None:
    """Return what keys or values repeat, if each run of their heads is one head again and again."""
    chain = [key]
    while _keeps_elements(node := chain[-1]):
        chain.append(node.all_input_nodes[0])
    if node.target is not aten.expand.default or not _casts_once(chain):
        return None
    if len(before := shape_of(node.all_input_nodes[0])) != len(shape_of(node)):
        return None
    dims = [dim for dim, size in enumerate(shape_of(node)) if size != before[dim]]
    if len(dims) != 1 or not _counts_repeats(node, dims[0], key):
        return None
    return Repeat(node.all_input_nodes[0], int(shape_of(node)[dims[0]]))


def sum_over_repeats(gradient: fx.Node, times: int) -> fx.Node | None:
    """Return the sum of a gradient over each run of heads, if nothing else reads it."""
    chain = [gradient]
    while len((node := chain[-1]).users) == 1 and _keeps_elements(reader := next(iter(node.users))):
        chain.append(reader)
    if not _casts_once(chain):
        return None
    total: Any = next(iter(node.users), None)
    if len(node.users) != 1 or total.target is not aten.sum.dim_IntList or len(arguments(total)["dim"] or ()) != 1:
        return None
    dim = arguments(total)["dim"][0] % len(shape_of(node))
    return total if shape_of(node)[dim] == times and _counts_repeats(node, dim, gradient) else None


def _casts_once(chain: list[fx.Node]) -> bool:
    """Whether one cast can stand for all along these tensors. A cast there and back is meant to round."""
    dtypes = [dtype for dtype, _ in itertools.groupby(node.meta["val"].dtype for node in chain)]
    return len(dtypes) <= 2 and all(dtype in _PRECISE for dtype in dtypes)


def _counts_repeats(tensor: fx.Node, dim: int, heads: fx.Node) -> bool:
    """Whether a dimension is the minor factor of the heads, in a tensor with the same elements."""
    times, inner = shape_of(tensor)[dim], math.prod(shape_of(tensor)[dim + 1 :])
    return (
        isinstance(times, int) and shape_of(heads)[1] % times == 0 and ratio(inner, math.prod(shape_of(heads)[2:])) == 1
    )


def _keeps_elements(call: fx.Node) -> bool:
    """Whether a call leaves the elements of its operand in their order. It may cast them."""
    if call.op != "call_function" or completed_output(call) is not None or call.target is aten.view.dtype:
        return False
    if call.target in (aten.slice.Tensor, aten.slice_backward.default, aten._to_copy.default):
        source = call.all_input_nodes[0]
        return shape_of(source) == shape_of(call) and source.meta["val"].device == call.meta["val"].device
    return call.target in (aten.clone.default, aten.alias.default) or rule_for(call.target).einsum is einsums.reshaped
