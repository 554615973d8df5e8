"""Turns one graph of ATen ops into graphs of regions."""

from __future__ import annotations

from torch import fx

from ...ir import Collective, Plan, Program, Region, Role
from ...ir.aten import OPAQUE, origin_of, results_of, set_results
from ...ir.order import Order
from ...ir.outline import Outliner, runs
from ...ir.plan import Progress
from ...ir.redistribution import redistribute
from ...ir.rewrite import add_results, chain, placeholders
from ..registry import register_pass
from .bodies import form_stages
from .cut import add_to_sum
from .layers import by_layer
from .pieces import cut, in_halves, last_gradient_first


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
        if plan.own_batches:
            _add_to_sums(plan, plan.trace.graph)
        outliner = Outliner(plan)
        phases: dict[bool, list[Region | Collective]] = {False: [], True: []}
        scattered = plan.strategy.overlap and plan.mesh.shard > 1 and plan.mesh.team_size == 1
        layers = runs(last_gradient_first(outliner) if scattered else outliner.nodes, outliner.owned)
        layers = in_halves(outliner, layers) if plan.own_batches else layers
        for run in cut(outliner, layers, plan.on_host) if plan.mesh.data_axes else layers:
            origin = origin_of(run[0])
            if run[0].target is redistribute:
                phases[origin.backward].append(outliner.transfer(run[0]))
                continue
            name = f"{origin.path or 'model'}_eager" if run[0].target is OPAQUE else origin.label
            phase = "backward" if origin.backward else "forward"
            region = outliner.region(f"{name}_{phase}", run)
            inside = plan.trace.opaque_layers.get(run[0].args[2], []) if run[0].target is OPAQUE else []  # type: ignore[arg-type]
            phases[origin.backward] += by_layer(plan, region, inside, phase)
        program.regions = [step for step in phases[False] + phases[True] if isinstance(step, Region)]
        program.forward, made = chain(phases[False])
        if phases[True]:
            program.backward, _ = chain(phases[True])
            add_results(program.forward, {key: made[key] for key in placeholders(program.backward, Role.ACTIVATION)})
        plan.order = Order.of(program.forward, program.backward)
    plan.programs = [program]


def _add_to_sums(plan: Plan, graph: fx.Graph) -> None:
    """Add each gradient to a pending sum, so that a tensor group's batches can add to one."""
    results, last = results_of(graph), graph.output_node().prev
    for key, node in results.items():
        if key.role is Role.GRADIENT:
            anchor = node if node.op == "call_function" and origin_of(node).backward else last
            results[key] = add_to_sum(plan.parameters[key.name], key.name, [node], anchor)
    set_results(graph, results)
