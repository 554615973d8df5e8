"""Puts off the gradients of weights, which no transfer needs, until an activation's gradient travels."""

from __future__ import annotations

import operator

from torch import fx

from ...analysis.rules import rule_for
from ...ir import Plan
from ...ir.aten import ancestors, has_effect, is_number, origin_of
from ...ir.placement import Partial
from ...ir.redistribution import redistribution_of
from ...ir.rewrite import reorder
from ...ir.routing import Routed
from ..registry import register_pass


@register_pass("defer_weight_gradients")
def defer_weight_gradients(plan: Plan) -> None:
    """In backward, start each transfer of an activation first, and compute the gradients of weights while it travels.

    A sum is followed by a gather with little work between them, so it leaves half of the waiting products for that.
    So does a delivery from experts, for the next layer's.
    Needs: the trace of a member, which no other plan shares.
    Leaves: the same ops, and the transfers in the same order.
    """
    if plan.trace is None or plan.mesh.tensor * plan.mesh.expert == 1 or not plan.strategy.overlap:
        return
    calls = [node for node in plan.trace.graph.nodes if node.op == "call_function"]
    backward = [node for node in calls if origin_of(node).backward]
    urgent = ancestors(node for node in backward if redistribution_of(node) or has_effect(node) or is_number(node))
    order, waiting, blocks = list[fx.Node](), list[fx.Node](), list[int]()
    for node in backward:
        if (block := origin_of(node).block) not in blocks[-2:]:
            blocks.append(block)
            if waiting and origin_of(waiting[0]).block not in blocks[-2:]:  # they hold on to activations
                order, waiting = order + waiting, []
        is_urgent = node in urgent or (node.target is operator.getitem and node.args[0] in urgent)
        (order if is_urgent else waiting).append(node)
        if moved := redistribution_of(node):
            is_followed = moved.source == Partial() or (isinstance(moved.source, Routed) and moved.source.at_experts)
            count = _first_half(waiting) if is_followed else len(waiting)
            order, waiting = order + waiting[:count], waiting[count:]
    reorder(plan.trace.graph, order + waiting)


def _first_half(nodes: list[fx.Node]) -> int:
    """The number of nodes before the second half of the products among them."""
    products = [index for index, node in enumerate(nodes) if rule_for(node.target).product]
    later = products[(len(products) + 1) // 2 :]
    return later[0] if later else len(nodes)
