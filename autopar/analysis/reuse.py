"""Finds the ops of a region that can write their result over a temporary which nothing reads again.

Regions stay functional. The pass `reuse_memory` does this to their variants, and the cost model counts on it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from ..ir.aten import aten, is_mutation, owner, viewed
from ..ir.values import size_of
from .rules import rule_for


def reusable(body: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Return, for each op that can write over an operand, that operand."""
    owners = {node: owner(node) for node in body.nodes if node.op != "output"}
    last_reader = {owners[source]: node for node in body.nodes for source in node.all_input_nodes}
    found = {}
    for node in body.nodes:
        for operand in _candidates(node):
            memory = owners[operand]
            alone = all(other is operand or owners[other] is not memory for other in node.all_input_nodes)
            if alone and last_reader[memory] is node and _is_fresh(operand) and _type(operand) == _type(node):
                found[node] = operand
                break
    return found


def _candidates(node: fx.Node) -> list[fx.Node]:
    overload = getattr(node.target, "__name__", "").partition(".")[2]
    if overload not in rule_for(node.target).in_place or is_mutation(node) or "val" not in node.meta:
        return []
    if node.target is aten._log_softmax_backward_data.default and not _has_plain_rows(node):
        return []
    return [operand for operand in node.args[: 1 + _commutes(node)] if isinstance(operand, fx.Node)]


def _has_plain_rows(softmax: fx.Node) -> bool:
    """Whether a log-softmax's backward may write over its gradient.

    The CPU kernel for the last dimension sums a row before it writes any of it. The others promise nothing.
    It takes its result to be contiguous. Traced strides do not prove that, but a loss's gradient always is.
    """
    fake, gradient = softmax.meta["val"], softmax.all_input_nodes[0]
    last = softmax.args[2] in (-1, fake.dim() - 1)
    return fake.is_cpu and last and gradient.target is aten.nll_loss_backward.default


def _commutes(node: fx.Node) -> bool:
    """Whether the operands may swap. A 16-bit kernel rounds a scalar of another type only if it comes first."""
    if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs:
        return False
    dtype, first = node.meta["val"].dtype, getattr(node.args[0], "meta", {}).get("val")
    return dtype.itemsize > 2 or getattr(first, "dtype", None) == dtype


def _is_fresh(node: fx.Node) -> bool:
    while rule_for(node.target).whole_view and (source := viewed(node)):
        node = source
    return rule_for(node.target).fresh and not is_mutation(node)


def _type(node: fx.Node) -> Any:
    fake = node.meta.get("val")
    if not isinstance(fake, Tensor) or not fake.is_floating_point():
        return node
    return fake.dtype, fake.device, *map(size_of, (*fake.shape, *fake.stride()))
