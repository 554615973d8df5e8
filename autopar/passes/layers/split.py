"""Tensor parallelism: rewrites a trace to what one member of a tensor group runs."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from ...analysis.splitting.between import place_by_tokens, place_with_owners
from ...analysis.splitting.placements import GraphPlacements
from ...analysis.splitting.weights import choose_splits
from ...errors import StrategyError
from ...ir import Axis, Plan
from ...ir.aten import Trace, aten, origin_of, owner, remove_dead, written
from ...ir.plan import WeightSplits, copy_graph
from ..registry import register_pass
from .losses import open_losses
from .writer import MemberWriter

_REASONS_SHOWN = 3


@register_pass("split_layers")
def split_layers(plan: Plan) -> None:
    """Split attention by heads, MLPs by width, and the embedding and the head by vocabulary. The first splits stay.

    Needs: the trace, or the splits of an earlier one.
    Leaves: each parameter's placement on the tensor axis, and the trace of the plan's member. Each of its nodes has a
    `meta["placement"]`, and a `redistribute` node stands wherever a tensor must travel.
    """
    if plan.mesh.tensor == 1 or not (plan.trace or plan.splitting):
        return
    if plan.trace:
        plan.splitting = plan.splitting or _choose(plan, plan.trace)
        plan.trace = _trace_of_member(plan, plan.trace, plan.splitting)
    assert plan.splitting
    for name, split in plan.splitting.splits.items():
        placements = plan.parameters[name].state.having(Axis.TENSOR, split)
        plan.parameters[name] = replace(plan.parameters[name], state=placements, gradient=placements, weight=placements)


def _choose(plan: Plan, trace: Trace) -> WeightSplits:
    found = choose_splits(trace, plan.mesh.tensor)
    if not found.splits:
        reasons = [f"{name} stays whole: {reason}." for name, reason in found.reasons.items()][:_REASONS_SHOWN]
        raise StrategyError(
            f"tensor={plan.mesh.tensor} finds no weight to split. "
            f"{' '.join([*trace.notes[:1], *reasons]) or 'The model has no matrix products.'} Leave tensor out."
        )
    return found


def _trace_of_member(plan: Plan, trace: Trace, splitting: WeightSplits) -> Trace:
    graph = copy_graph(trace.graph)
    _cast_once(graph)
    open_losses(graph, {split.cut.size for split in splitting.splits.values()})
    remove_dead(graph)
    placements = GraphPlacements(graph, splitting.splits)
    (place_with_owners if plan.own_batches else place_by_tokens)(graph, placements)
    writer = MemberWriter(plan, replace(trace, graph=graph), placements)
    return replace(trace, graph=writer.write(), unobservable=frozenset(writer.unobservable))


def _cast_once(graph: fx.Graph) -> None:
    """Merge equal casts of one activation. Autocast makes one for each product, and each would travel."""
    changing = {owner(target) for node in graph.nodes for target in written(node)}
    first: dict[object, fx.Node] = {}
    for cast in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        source, origin = cast.all_input_nodes[0], origin_of(cast)
        if owner(source).op != "placeholder" and changing.isdisjoint((owner(source), cast)):
            same = first.setdefault((source, str(cast.kwargs), origin.block, origin.backward), cast)
            if same is not cast and all(user.op != "output" for user in cast.users):
                cast.replace_all_uses_with(same)
