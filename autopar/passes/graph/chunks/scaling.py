"""Scales the gradients that forward has computed for a scalar of one, so that they are those of the real scalar."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from torch import fx

from ....analysis.linearity import is_linear_in, zeros_in
from ....analysis.rows import op_name
from ....analysis.rules import reads_values
from ....analysis.tokens import Unchunkable
from ....ir.aten import add_node, arguments, aten
from ....torch_compat.tracing import faking, mode_of

_CLASS_LOSSES = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
#: These write a zero where they drop a gradient, even one that is infinite.
_DROPPING = {"where", "masked_fill"} | {
    f"{name}_backward" for name in ("threshold", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink")
}


def require_linear(nodes: Sequence[fx.Node], flowing: Collection[fx.Node]) -> None:
    """Refuse ops whose results are not in proportion to their gradient, as when a custom backward adds its own."""
    zeros = zeros_in(nodes[0].graph) if nodes else set()
    for node in nodes:
        if any(source in flowing for source in reads_values(node)) and not is_linear_in(node, flowing, zeros):
            raise Unchunkable(f"{node.target} may add a gradient that a custom backward has made")


def require_no_dropping(calls: Sequence[fx.Node], entries: Collection[fx.Node], flowing: Collection[fx.Node]) -> None:
    """Refuse wide ops for which `factor_for` could not tell whether an infinite gradient gets through them."""
    for call in calls:
        if call.target in _CLASS_LOSSES:
            drops = arguments(call)["grad_output"] not in entries
        else:
            drops = op_name(call) in _DROPPING and any(source in flowing for source in reads_values(call))
        if drops:
            raise Unchunkable(f"{call.target} drops gradients, however large")


def factor_for(scalar: fx.Node, calls: Sequence[fx.Node], entries: Collection[fx.Node], end: fx.Node) -> fx.Node:
    """Add the factor for the gradients of some wide calls: the scalar, or zero if it is not finite and reaches none.

    A script that divides a summed loss by a count of zero makes it infinite. If all labels are ignored, eager code then
    gives zeros; if a mask multiplies the losses, NaN. The `entries`, which are narrow, tell the two apart.
    """
    add = functools.partial(add_node, end.graph, like=calls[0])
    with end.graph.inserting_before(end), faking(mode_of(scalar.meta["val"])):
        factor = add(aten.nan_to_num.default, scalar, 0.0, 0.0, 0.0)
        for call in calls:
            for entry in (source for source in reads_values(call) if source in entries):
                if call.target in _CLASS_LOSSES:
                    ignored = add(aten.eq.Scalar, arguments(call)["target"], arguments(call)["ignore_index"])
                    entry = add(aten.masked_fill.Scalar, entry, ignored, 0)
                zero_or_nan = add(aten.sum.default, add(aten.sub.Tensor, entry, entry), dtype=scalar.meta["val"].dtype)
                factor = add(aten.add.Tensor, factor, zero_or_nan)
    return factor
