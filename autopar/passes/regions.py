"""From one graph of ATen ops to graphs of regions."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from torch import fx

from ..ir import Plan, Program, Region, Role, value_of
from ..ir.aten import OPAQUE, origin_of
from ..ir.order import Order
from ..ir.outline import Outliner
from ..ir.plan import Progress
from ..ir.rewrite import add_placeholder, add_results, add_run, new_graph, placeholders
from ..ir.values import Key
from .registry import register_pass

_RETURNED = (Role.OUTPUT, Role.GRADIENT, Role.INPUT_GRADIENT)


@register_pass("form_regions")
def form_regions(plan: Plan) -> None:
    """Group the trace's ops into regions: one for each layer's forward, and one for its backward.

    Needs: the trace.
    Leaves: one program. Its forward and backward run regions on whole weights, and return unreduced gradients.
    """
    program = Program()
    if plan.trace:
        outliner = Outliner(plan.trace, plan.unreduced)
        phases: dict[bool, list[Region]] = {False: [], True: []}
        for run in runs(outliner.nodes):
            origin = origin_of(run[0])
            name = f"{origin.path or 'model'}_eager" if run[0].target is OPAQUE else origin.label
            region = outliner.region(f"{name}_{'backward' if origin.backward else 'forward'}", run)
            phases[origin.backward].append(region)
        program.regions = phases[False] + phases[True]
        program.forward, made = chain(phases[False])
        if phases[True]:
            program.backward, _ = chain(phases[True])
            add_results(program.forward, {key: made[key] for key in placeholders(program.backward, Role.ACTIVATION)})
        plan.order = Order.of(program.forward, program.backward)
    plan.programs = [program]
    plan.progress |= Progress.REGIONS


def runs(nodes: Iterable[fx.Node]) -> list[list[fx.Node]]:
    """Split nodes wherever the block or the phase changes. An opaque call stands alone."""
    found: list[list[fx.Node]] = []
    run_of: dict[object, list[fx.Node]] = {}
    previous = None
    for node in nodes:
        if node.target is operator.getitem:
            run = run_of[node.args[0]]
        else:
            label = node if node.target is OPAQUE else (origin_of(node).backward, origin_of(node).block)
            if label != previous:
                found.append([])
            run, previous = found[-1], label
        run.append(node)
        run_of[node] = run
    return found


def chain(regions: Iterable[Region]) -> tuple[fx.Graph, dict[Key, fx.Node]]:
    """A graph that runs these regions and takes what none of them makes, and its nodes by key."""
    graph, nodes = new_graph(), dict[Key, fx.Node]()
    for region in regions:
        for value in region.operands:
            if value.key not in nodes:
                nodes[value.key] = add_placeholder(graph, value)
        results = add_run(graph, region, [nodes[value.key] for value in region.operands])
        nodes |= {value_of(node).key: node for node in results}
    add_results(graph, {key: node for key, node in nodes.items() if key.role in _RETURNED})
    return graph, nodes
