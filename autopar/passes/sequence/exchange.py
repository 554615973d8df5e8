"""Writes out how the members of a context group exchange what attention needs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import fx

from ...analysis.tokens import maker_of, shape_of
from ...cost.collectives import link_along
from ...cost.hardware import default_hardware
from ...cost.regions import op_work
from ...errors import StrategyError
from ...ir import Axis, Plan
from ...ir.aten import arguments, origin_of, remove_dead
from ...ir.cuts import Split
from ...ir.redistribution import placement_of
from ...kernels.attention import ATTENTION, ATTENTION_BACKWARD
from ..registry import register_pass
from .by_heads import HeadExchange
from .by_keys import KeyExchange
from .masks import makers_of_squares
from .methods import ExchangeMethod, Kernels, Operands
from .parts import SequenceBuilder
from .repeats import repeat_in, sum_over_repeats

_METHODS: dict[str, type[ExchangeMethod]] = {"keys": KeyExchange, "heads": HeadExchange}
#: Backward has five products where forward has two.
_STEP_PER_FORWARD = 3.5


@register_pass("exchange_attention")
def exchange_attention(plan: Plan) -> None:
    """Let each member gather the keys and values, or trade its positions for heads, whichever is predicted faster.

    Needs: the trace of a context group, which no other plan shares.
    Leaves: attention that runs on what a member has, between `redistribute` nodes. Key heads travel before they are
    repeated. With `overlap`, each call is cut in two, so that one part computes while the other's tensors travel.
    """
    if plan.mesh.context == 1 or plan.trace is None:
        return
    graph = plan.trace.graph
    layers = {call: [call] for call in graph.nodes if call.target is ATTENTION}
    for call in (node for node in graph.nodes if node.target is ATTENTION_BACKWARD):
        layers[maker_of(arguments(call)["logsumexp"])[0]].append(call)
    if plan.strategy.context_exchange == "heads" and plan.trace.lengths and not layers:
        raise StrategyError(
            "context_exchange='heads' needs a fused kernel of scaled_dot_product_attention, and this call has none: "
            "its attention is written out, or torch writes it out, as for dropout on a CPU. Leave context_exchange out."
        )
    builder = SequenceBuilder(graph, plan.trace, plan.mesh.context)
    kernels, notes = Kernels(builder), dict[tuple[str, str], None]()
    for calls in layers.values():
        path = origin_of(calls[0]).path or "model"
        notes[path, _rewrite(plan, kernels, calls).description] = None
        for maker in makers_of_squares(arguments(calls[0])["mask"])[:1]:
            notes[path, f"builds its whole mask, since {maker.target} is not pointwise"] = None
    remove_dead(graph)
    plan.trace = replace(plan.trace, symbols=builder.symbols, mixing=(*notes, *plan.trace.mixing))


def _rewrite(plan: Plan, kernels: Kernels, calls: list[fx.Node]) -> ExchangeMethod:
    """Replace a call of attention, and those of its backward."""
    builder, first = kernels.builder, calls[0]
    gradients = [result for call in calls if call.target is ATTENTION_BACKWARD for result in call.users]
    builder.origin = origin_of(first)
    with builder.at(first):
        operands, sums = _unrepeated(builder, first, [each for each in gradients if maker_of(each)[1]])
    # Tensor groups have one seed, and their members must not drop the same scores of different heads.
    salt = plan.member * any(isinstance(placement_of(result), Split) for result in first.users)
    methods = {
        name: kind(kernels, operands, arguments(first), salt, plan.strategy.overlap) for name, kind in _METHODS.items()
    }
    method = methods.get(plan.strategy.context_exchange) or min(
        methods.values(), key=lambda each: _seconds(plan, each, first, bool(gradients))
    )
    for call in calls:
        builder.origin = origin_of(call)
        made = method.forward(call) if call.target is ATTENTION else method.backward(call)
        with builder.at(call):
            for result in list(call.users):
                old, new = sums.get(result, result), made[maker_of(result)[1]]
                old.replace_all_uses_with(builder.like(new, shape_of(old), old.meta["val"].dtype))
    return method


def _unrepeated(
    builder: SequenceBuilder, call: fx.Node, gradients: list[fx.Node]
) -> tuple[Operands, dict[fx.Node, fx.Node]]:
    """Attention's operands with each key head once, and for their gradients the sums that the new ones replace."""
    query, key, value = operands = Operands(*(arguments(call)[name] for name in Operands._fields))
    repeats = [repeat for tensor in (key, value) if (repeat := repeat_in(tensor))]
    if len(repeats) < 2 or (times := repeats[0].times) != repeats[1].times:
        return operands, {}
    sums: Any = {gradient: sum_over_repeats(gradient, times) for gradient in gradients}
    if None in sums.values():
        return operands, {}
    rows, heads, length, _ = shape_of(key)
    key, value = (
        builder.like(repeat.source, (rows, heads // times, length, shape_of(old)[3]), old.meta["val"].dtype)
        for repeat, old in zip(repeats, (key, value))
    )
    return Operands(query, key, value), sums


def _seconds(plan: Plan, method: ExchangeMethod, call: fx.Node, trains: bool) -> float:
    """The time of the busiest member's attention and of its transfers, if nothing were to hide those."""
    assert plan.trace
    hardware, sizes = plan.hardware or default_hardware(), plan.trace.example_sizes
    link, (nbytes, transfers) = link_along(plan.mesh, Axis.CONTEXT, hardware), method.traffic(trains)
    work = op_work(call).at(sizes).seconds(hardware) * plan.mesh.context * (_STEP_PER_FORWARD if trains else 1)
    return float(work * method.imbalance + nbytes / link.bandwidth + transfers * link.latency)
