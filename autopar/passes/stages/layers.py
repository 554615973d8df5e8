"""Splits the region of an opaque module into one for each of its layers, so that collectives can run between them.

Eager code cannot be paused, so the first of these regions runs the whole module, and the module moves the executor on
through the others. While the executor stands at a layer's region, the module reads that region's weights. When it moves
on, the region returns the gradients that the module has completed.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import Plan, Region, Role
from ...ir.aten import OpaqueLayer
from ...ir.region import LayerBody, OpaqueBody, StartBody
from ...strategy.options import offloads_state


def by_layer(plan: Plan, region: Region, layers: Sequence[OpaqueLayer], phase: str) -> list[Region]:
    """Return the regions that stand for an opaque one. It stays whole where nothing would be gained.

    It also stays whole for a plugin: what strays from the order of the layers travels outside the graph, where a
    plugin's rewrites would not reach it. And in a team, whose other members may not run the module, or not count.
    """
    gathers = plan.gathers
    reduces = phase == "backward" and (plan.mesh.world_size > 1 or offloads_state(plan.strategy))
    if not layers or plan.strategy.passes or plan.mesh.shares_layers or not (gathers or reduces):
        return [region]
    body = region.body
    assert isinstance(body, OpaqueBody)
    own = {name for layer in layers for name in layer.weights} if gathers else set()
    weights = {value.name: value for value in region.operands if value.role is Role.WEIGHT}
    common = [p for p, value in enumerate(region.operands) if value.role is not Role.WEIGHT or value.name not in own]
    early = {position for layer in layers[:-1] for position in layer.gradients}

    regions = [Region(region.name, (), (), StartBody(body.function, tuple(common), len(region.operands)))]
    for layer in layers:
        holds_all = layer is layers[0] or (gathers and layer is layers[-1])
        taken = [p for p in common if holds_all or region.operands[p].role is not Role.WEIGHT]
        operands = [region.operands[p] for p in taken] + [weights[name] for name in layer.weights if name in own]
        results = [
            (position, value)
            for position, value in zip(body.positions, region.results)
            if (position not in early if layer is layers[-1] else position in layer.gradients)
        ]
        regions.append(
            Region(
                f"{region.name}.{layer.path}",
                tuple(operands),
                tuple(value for _, value in results),
                LayerBody(tuple(position for position, _ in results)),
                frozenset(place for place, p in enumerate(taken) if p in region.tangents),
            )
        )
    return regions
