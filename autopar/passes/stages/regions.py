"""Turns one graph of ATen ops into graphs of regions."""

from __future__ import annotations

from ...ir import Plan, Program, Region, Role
from ...ir.aten import OPAQUE, origin_of
from ...ir.order import Order
from ...ir.outline import Outliner, runs
from ...ir.plan import Progress
from ...ir.rewrite import add_results, chain, placeholders
from ..registry import register_pass
from .bodies import form_stages
from .layers import by_layer
from .pieces import cut, last_gradient_first


@register_pass("form_regions")
def form_regions(plan: Plan) -> None:
    """Group the trace's ops into regions: one for each layer's forward, and one for its backward, or a few.

    Needs: the trace.
    Leaves: one program. Its forward and backward run regions on whole weights, and return unreduced gradients.
    A pipeline gets a program for each pipeline rank instead, which holds its stages' bodies.
    """
    plan.progress |= Progress.REGIONS
    if plan.staging:
        form_stages(plan)
        return
    program = Program()
    if plan.trace:
        outliner = Outliner(plan.trace, plan.unreduced, shares=not plan.strategy.passes)
        phases: dict[bool, list[Region]] = {False: [], True: []}
        scattered = plan.strategy.overlap and plan.mesh.shard > 1
        layers = runs(last_gradient_first(outliner) if scattered else outliner.nodes)
        for run in cut(outliner, layers, plan.on_host) if plan.mesh.world_size > 1 else layers:
            origin = origin_of(run[0])
            name = f"{origin.path or 'model'}_eager" if run[0].target is OPAQUE else origin.label
            phase = "backward" if origin.backward else "forward"
            region = outliner.region(f"{name}_{phase}", run)
            inside = plan.trace.opaque_layers.get(run[0].args[2], []) if run[0].target is OPAQUE else []  # type: ignore[arg-type]
            phases[origin.backward] += by_layer(plan, region, inside, phase)
        program.regions = phases[False] + phases[True]
        program.forward, made = chain(phases[False])
        if phases[True]:
            program.backward, _ = chain(phases[True])
            add_results(program.forward, {key: made[key] for key in placeholders(program.backward, Role.ACTIVATION)})
        plan.order = Order.of(program.forward, program.backward)
    plan.programs = [program]
