"""The time and the memory of each layer of a plan."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from ..ir import Plan, Role, calls, ops, value_of
from ..ir.rewrite import placeholders
from ..ir.values import evaluate
from .regions import RegionCosts

__all__ = ["LayerCost", "layer_costs"]


class LayerCost(NamedTuple):
    """One layer's time, memory and number of ops. Sizes are in bytes."""

    seconds: float = 0  # of forward and backward
    saved: int = 0  # the activations that forward leaves for backward
    passed: int = 0  # the largest that it hands on
    weights: int = 0
    ops: int = 0


def layer_costs(front: Plan, costs: RegionCosts) -> dict[str, LayerCost]:
    """Each layer's cost by label, in the order in which the layers first run. Opaque regions are left out."""
    (program,) = front.programs
    wanted = placeholders(program.backward, Role.ACTIVATION) if program.backward else {}
    layers: dict[str, LayerCost] = {}
    for graph in front.graphs():
        for node in calls(graph, ops.run):
            region: Any = node.args[0]
            if not isinstance(region.body, fx.Graph):
                continue
            cost, name = costs.of(region), region.layer
            seconds, saved, passed, weights, count = layers.get(name, LayerCost())
            if graph is program.forward:
                blocks = {kept for value, kept in zip(region.results, cost.results) if kept and value.key in wanted}
                saved += sum(block.nbytes for block in blocks)
                weights += sum(int(value.nbytes) for value in region.operands if value.role is Role.WEIGHT)
                onward = [result for result in node.users if any(user.target is ops.run for user in result.users)]
                passed = max((evaluate(value_of(result).nbytes, costs.sizes) for result in onward), default=0)
            layers[name] = LayerCost(seconds + cost.seconds, saved, passed, weights, count + cost.ops)
    return layers
