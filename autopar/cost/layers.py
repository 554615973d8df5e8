"""The work and the memory of each layer of a plan, as far as they are known before it is simulated."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from torch import fx

from ..ir import Plan, Role, calls, ops, value_of
from ..ir.rewrite import placeholders
from ..ir.values import Key
from .regions import RegionCosts

__all__ = ["LayerCost", "layer_costs"]


class LayerCost(NamedTuple):
    """One layer's time and memory. Sizes are in bytes."""

    seconds: float = 0  # that forward and backward compute
    saved: int = 0  # the activations that it leaves for backward
    passed: int = 0  # the largest that it hands on
    weights: frozenset[str] = frozenset()


def layer_costs(front: Plan, costs: RegionCosts) -> dict[str, LayerCost]:
    """Each layer's cost by label, in the order in which the layers first run. Opaque regions are left out."""
    (program,) = front.programs
    wanted = placeholders(program.backward, Role.ACTIVATION) if program.backward else {}
    layers: dict[str, LayerCost] = {}
    counted: set[fx.Node] = set()
    for graph in front.graphs():
        for node in calls(graph, ops.run):
            region: Any = node.args[0]
            if not isinstance(region.body, fx.Graph):
                continue
            cost, name = costs.of(region), region.layer
            seconds, saved, passed, weights = layers.get(name, LayerCost())
            if graph is program.forward:
                saved += _saved_by(node, wanted, counted, costs)
                weights |= {value.name for value in region.operands if value.role is Role.WEIGHT}
                onward = [result for result in node.users if any(user.op != "output" for user in result.users)]
                passed = max((costs.number(value_of(result).nbytes) for result in onward), default=passed)
            layers[name] = LayerCost(seconds + cost.seconds, saved, passed, weights)
    return layers


def _saved_by(run: fx.Node, wanted: Container[Key], counted: set[fx.Node], costs: RegionCosts) -> int:
    """The bytes that a region leaves for backward, which reads what is `wanted`.

    A gathered operand may be kept itself, or through a view. It is then added to those that are `counted`.
    """
    region: Any = run.args[0]
    operands: Any = run.args[1:]
    blocks = {kept for value, kept in zip(region.results, costs.of(region).results) if kept and value.key in wanted}
    saved, shown = sum(block.nbytes for block in blocks), {block.operand for block in blocks}
    for place, operand in enumerate(operands):
        is_kept = place in shown or value_of(operand).key in wanted
        if is_kept and _has_arrived(operand) and operand not in counted:
            counted.add(operand)
            saved += costs.number(value_of(operand).nbytes)
    return saved


def _has_arrived(operand: fx.Node) -> bool:
    """Whether a value is the result of a transfer."""
    return any(source.target is ops.wait for source in operand.all_input_nodes)
