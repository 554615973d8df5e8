"""Makes a region's graph for the tangents that it is given."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import fx

from ...cost.walk import present_tangents
from ...ir import Plan, Role, calls, ops
from ...ir.aten import aten, completed_output, is_mutation
from ...ir.loops import loops_in
from ...ir.plan import Progress, copy_graph
from ...ir.rewrite import placeholders
from ...ir.variants import Variant
from ..registry import register_pass


@register_pass("specialize_regions")
def specialize_regions(plan: Plan) -> None:
    """Drop from each variant the work on tangents that are None, and the marks that no hook waits for.

    Needs: the variants that are wanted.
    Leaves: a functional graph of its own for each. It reshapes where the trace viewed.
    """
    for variant in plan.variants:
        body: Any = variant.region.without(variant.absent, variant.observed).body
        graph = plan.variants[variant] = copy_graph(body)
        for node in list(graph.nodes):
            # Real kernels may give other strides than fake ones. In a functional graph a copy is as good as a view.
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
            elif is_mutation(node):  # the model's own, which the verifier lets pass
                node.meta["writes_buffer"] = True
            elif completed_output(node) is not None and not variant.observed:
                node.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(node)
    plan.progress |= Progress.LOWERED


def usual_variants(plan: Plan) -> Iterator[Variant]:
    """The variants that a step runs if only its loss has a gradient."""
    for program in plan.programs:
        for graph in program.computing().values():
            if graph is program.backward:
                present = {value.key for value in present_tangents(graph)}
                yield from _variants(
                    graph, [n for k, n in placeholders(graph, Role.TANGENT).items() if k not in present]
                )
                continue
            yield from _variants(graph, ())
            if sums := placeholders(graph, Role.PENDING):  # the first microbatch finds none
                yield from _variants(graph, sums.values())


def _variants(graph: fx.Graph, none: Collection[fx.Node]) -> Iterator[Variant]:
    missing = set(none)
    for node in calls(graph, ops.run):
        region: Any = node.args[0]
        if isinstance(region.body, fx.Graph):
            operands = ops.operands_of(node)
            absent = tuple(position for position in sorted(region.tangents) if operands[position] in missing)
            results = region.without(absent).body.output_node().args[0]
            missing.update(user for user in node.users if results[user.args[1]] is None)
            yield Variant(region, absent)
            yield from (Variant(loop.region) for loop in loops_in(region.body))
