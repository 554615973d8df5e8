"""Finds the ops of a region that can write their result over a temporary which nothing reads again.

Regions stay functional. The runtime does this as it builds one, and the cost model counts on it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from .aten import aten, owner, viewed
from .values import size_of

#: Each op, and its form that writes over the first operand.
_IN_PLACE: dict[Any, Any] = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for overload, names in {
        "Tensor": "add sub mul div",
        "Scalar": "add sub div masked_fill",
        "default": "neg exp relu gelu silu sigmoid tanh sqrt rsqrt",
    }.items()
    for name in names.split()
} | {aten.mul.Scalar: aten.mul_.Tensor}  # `mul_.Scalar` would round its number to a 16-bit tensor's type
#: Each op, its form that is told where to write, and the name under which it is told.
_INTO: dict[Any, tuple[Any, str]] = {
    aten.silu_backward.default: (aten.silu_backward.grad_input, "grad_input"),
    aten.gelu_backward.default: (aten.gelu_backward.grad_input, "grad_input"),
    aten.tanh_backward.default: (aten.tanh_backward.grad_input, "grad_input"),
    aten.sigmoid_backward.default: (aten.sigmoid_backward.grad_input, "grad_input"),
    aten.threshold_backward.default: (aten.threshold_backward.grad_input, "grad_input"),
    aten._log_softmax_backward_data.default: (aten._log_softmax_backward_data.out, "out"),
}
#: Ops that are known to return memory of their own.
_FRESH = {
    *(*_IN_PLACE, *_INTO, aten.mm.default, aten.addmm.default, aten.bmm.default, aten.cat.default),
    *(aten.clone.default, aten._to_copy.default, aten.pow.Tensor_Scalar, aten.nll_loss_backward.default),
}
#: Views that show each element once.
_WHOLE_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.alias.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default),
}


def reusable(body: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each op that can, the operand that it writes over."""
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


def reuse_memory(body: fx.Graph) -> None:
    for node, operand in reusable(body).items():
        if node.target in _INTO:
            node.target, name = _INTO[node.target]
            node.update_kwarg(name, operand)
        else:
            node.args = node.args if operand is node.args[0] else node.args[::-1]
            node.target = _IN_PLACE[node.target]


def _candidates(node: fx.Node) -> list[fx.Node]:
    if (node.target not in _IN_PLACE and node.target not in _INTO) or "val" not in node.meta:
        return []
    if node.target is aten._log_softmax_backward_data.default and not _has_plain_rows(node):
        return []
    return [operand for operand in node.args[: 1 + _commutes(node)] if isinstance(operand, fx.Node)]


def _has_plain_rows(softmax: fx.Node) -> bool:
    """The CPU kernel for the last dimension sums a row before it writes any of it. The others promise nothing.

    It takes its result to be contiguous. Traced strides do not prove that, but a loss's gradient always is.
    """
    fake, gradient = softmax.meta["val"], softmax.all_input_nodes[0]
    last = softmax.args[2] in (-1, fake.dim() - 1)
    return fake.is_cpu and last and gradient.target is aten.nll_loss_backward.default


def _commutes(node: fx.Node) -> bool:
    """A 16-bit kernel rounds a scalar of another type only if it comes first."""
    if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs:
        return False
    dtype, first = node.meta["val"].dtype, getattr(node.args[0], "meta", {}).get("val")
    return dtype.itemsize > 2 or getattr(first, "dtype", None) == dtype


def _is_fresh(node: fx.Node) -> bool:
    while node.target in _WHOLE_VIEWS and (source := viewed(node)):
        node = source
    return node.target in _FRESH


def _type(node: fx.Node) -> Any:
    fake = node.meta.get("val")
    if not isinstance(fake, Tensor) or not fake.is_floating_point():
        return node
    return fake.dtype, fake.device, *map(size_of, (*fake.shape, *fake.stride()))
