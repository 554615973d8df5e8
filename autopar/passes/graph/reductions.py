"""Rewrites means over tokens as plain sums, which chunks or ranks can add to."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from ...analysis import einsums
from ...analysis.rules import factors_of
from ...analysis.tokens import CLASS_LOSSES, FILLS, MEANS, TokenAnalysis, Unchunkable, is_plain_loss, shape_of
from ...ir.aten import add_node, arguments, aten
from ...ir.region import size_node
from ...torch_compat.tracing import faking, mode_of
from .sums import cast, sum_dtype, total_weight


def simplify_reductions(analysis: TokenAnalysis) -> None:
    """Leave only sums and products to reduce over tokens. The analysis is stale afterwards."""
    for call in analysis.cuts:
        for user in [user for user in call.users if user.target in FILLS]:
            _fill_without_template(user)
    for call, cut in analysis.cuts.items():
        if call.target not in MEANS or not cut.results:
            reduce_by_sum(call)


def reduce_by_sum(call: fx.Node) -> None:
    """Rewrite a mean, a loss or a loss's backward, so that only a plain sum reduces. Any other call stays."""
    rewrite: Callable[[fx.Node], None]
    if call.target in CLASS_LOSSES:
        rewrite = _sum_losses
    elif call.target in MEANS:
        rewrite = _divide_sum
    elif is_plain_loss(call) and arguments(call)["reduction"] != einsums.NO_REDUCTION:
        rewrite = _reduce_apart
    else:
        return
    with call.graph.inserting_before(call), faking(mode_of(call.all_input_nodes[0].meta["val"])):
        rewrite(call)


def _fill_without_template(call: fx.Node) -> None:
    """Keep a call such as `logits.new_zeros(size)` from reading the logits."""
    given, fake = arguments(call), call.meta["val"]
    call.args = given["size"], given.get("fill_value", FILLS[call.target])
    call.target, call.kwargs = aten.full.default, {"dtype": fake.dtype, "device": fake.device}


def _sum_losses(loss: fx.Node) -> None:
    """Take each token's loss, and reduce those. The mean's divisor then comes from the targets alone."""
    add, given = functools.partial(add_node, loss.graph, like=loss), arguments(loss)
    dtype = given["self"].meta["val"].dtype
    operands = given["self"], given["target"], given["weight"], einsums.NO_REDUCTION, given["ignore_index"]
    # torch's fake kernels fix the sizes of such a call.
    call = loss.graph.call_function(loss.target, operands)  # type: ignore[arg-type]
    terms = given["self"].meta["val"].new_empty(given["target"].meta["val"].shape)
    call.meta.update(loss.meta, val=(terms, loss.meta["val"][1]))
    total = add(operator.getitem, call, 0)
    weight = total_weight(given["target"], given["weight"], given["ignore_index"], sum_dtype(dtype), loss)
    if given["reduction"] != einsums.NO_REDUCTION:
        total = add(aten.sum.default, total, dtype=sum_dtype(dtype))
    results = add(aten.div.Tensor, total, weight) if given["reduction"] == einsums.MEAN else total, weight
    for part in list(loss.users):
        position: Any = part.args[1]
        part.replace_all_uses_with(cast(results[position], dtype))
        loss.graph.erase_node(part)
    loss.graph.erase_node(loss)


def _reduce_apart(loss: Any) -> None:
    """Take the reduction out of an elementwise loss, or the division out of its backward."""
    add, given = functools.partial(add_node, loss.graph, like=loss), arguments(loss)
    is_mean, count = given["reduction"] == einsums.MEAN, math.prod(given["self"].meta["val"].shape)
    if shape_of(given["self"]) != shape_of(given["target"]):
        raise Unchunkable(f"{loss.target} broadcasts its operands")
    if "grad_output" in given:
        divisor = size_node(loss.graph, count, loss) if is_mean else 1
        given |= {"grad_output": add(aten.div.Scalar, given["grad_output"], divisor), "reduction": einsums.SUM}
        loss.args, loss.kwargs = tuple(given.values()), {}
        return
    total = add(aten.sum.default, add(loss.target, *(given | {"reduction": einsums.NO_REDUCTION}).values()))
    loss.replace_all_uses_with(add(aten.div.Scalar, total, size_node(loss.graph, count, loss)) if is_mean else total)
    loss.graph.erase_node(loss)


def _divide_sum(mean: fx.Node) -> None:
    add, given, dtype = functools.partial(add_node, mean.graph, like=mean), arguments(mean), mean.meta["val"].dtype
    factors = factors_of(mean)
    assert factors
    dims = [dim for dim in range(len(shape_of(given["self"]))) if dim in factors.summed]
    total = add(aten.sum.dim_IntList, given["self"], dims, given.get("keepdim", False), dtype=sum_dtype(dtype))
    count = math.prod(given["self"].meta["val"].shape[dim] for dim in dims)
    mean.replace_all_uses_with(cast(add(aten.div.Scalar, total, size_node(mean.graph, count, mean)), dtype))
    mean.graph.erase_node(mean)
