"""Which layers to recompute: a knapsack problem."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from ..ir import Plan, Role, calls, ops, value_of
from ..ir.rewrite import placeholders
from ..ir.values import evaluate
from .regions import RegionCosts

__all__ = ["LayerCost", "cheapest_layers", "layer_costs"]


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


def cheapest_layers(savings: Mapping[str, LayerCost], needed: int) -> list[str]:
    """The layers that save `needed` bytes between them in the least time, or all if they cannot."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    # Equal layers are one variable. The earliest of them are taken, since their memory is held for longest.
    kinds: dict[LayerCost, list[str]] = {}
    for name, saving in savings.items():
        kinds.setdefault(saving._replace(seconds=round(saving.seconds, 12)), []).append(name)
    slowest = max(kind.seconds for kind in kinds) or 1
    solution = milp(
        [kind.seconds / slowest + 1e-3 for kind in kinds],
        integrality=1,
        bounds=Bounds(0, [len(names) for names in kinds.values()]),
        constraints=LinearConstraint([[kind.saved / needed for kind in kinds]], lb=1),
    )
    if not solution.success:
        return list(savings)
    chosen = {name for names, count in zip(kinds.values(), solution.x) for name in names[: round(count)]}
    return [name for name in savings if name in chosen]
