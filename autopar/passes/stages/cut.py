"""Decides which stage runs each op, and so which pipeline ranks hold each parameter."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from ...analysis.rows import from_inputs_alone
from ...ir import Axis, Owned, Parameter, Plan, Role, value_of
from ...ir import aten as graphs
from ...ir.aten import add_node, aten, origin_of
from ...ir.order import Order
from ...ir.outline import Outliner
from ...ir.pipeline import Block, Staging
from ...ir.plan import copy_graph
from ...ir.values import Key, describe
from ..registry import register_pass
from .places import blocks_of, choose_cuts, place_of


@register_pass("cut_stages")
def cut_stages(plan: Plan) -> None:
    """Share the model out among a pipeline's stages, by modelled cost or as `cuts` says. The first cut stays.

    Needs: the trace, or the cut of an earlier one.
    Leaves: each op's stage in `meta["stage"]`, and each parameter owned by the pipeline ranks that read it. A stage
    computes for itself what comes from the inputs alone, and adds its term of each gradient to a pending sum.
    """
    if not plan.staging or not (plan.trace or plan.staging.placement):
        return
    if plan.trace:
        trace = plan.trace = replace(plan.trace, graph=copy_graph(plan.trace.graph))
        if not plan.staging.placement:
            plan.staging = choose_cuts(plan, plan.staging, trace)
        mark_stages(trace.graph, plan.staging)
        _repeat_local_values(trace.graph)
        _add_to_sums(plan, trace.graph)
        if not plan.staging.weights:
            plan.staging = replace(plan.staging, weights=_weights(plan))
    holders = defaultdict(set)
    for stage, pp_rank in enumerate(plan.staging.placement):
        for name in plan.staging.weights_of(stage):
            holders[name].add(pp_rank)
    for name, parameter in plan.parameters.items():
        owned = parameter.state.having(Axis.PIPELINE, Owned(tuple(sorted(holders[name]))))
        plan.parameters[name] = replace(parameter, state=owned, gradient=owned, weight=owned)
    plan.order = Order(tuple(group for groups in plan.staging.weights for group in groups))


def mark_stages(graph: fx.Graph, staging: Staging) -> None:
    """Give a stage to each op that has none. A block that the cut has not seen stays with the one before it."""
    blocks, stages, stage = blocks_of(graph), {}, 0
    for place in sorted({place_of(node) for node in graph.nodes if node.op == "call_function"}):
        named = blocks[place.block], Block(place.module, 0)
        stage = stages[place] = max(stage, *(staging.blocks.get(block, 0) for block in named))
    for node in graph.nodes:
        if node.op == "call_function" and "stage" not in node.meta:
            origin = origin_of(node)
            sources = [source for source in node.all_input_nodes if "stage" in source.meta]
            same = [s.meta["stage"] for s in sources if origin_of(s).backward == origin.backward and _travels(s)]
            if node.target is operator.getitem:
                node.meta["stage"] = sources[0].meta["stage"]
            else:
                node.meta["stage"] = (min if origin.backward else max)([stages[place_of(node)], *same])


def _travels(node: fx.Node) -> bool:
    return not graphs.is_number(node)


def _repeat_local_values(graph: fx.Graph) -> None:
    """Copy the ops that depend on the inputs alone to each stage that reads them.

    Masks and position ids are cheaper to compute again than to send through every stage.
    """
    local = {node for node in from_inputs_alone(graph) if node.op == "call_function" and _travels(node)}
    copies: dict[tuple[fx.Node, int], fx.Node] = {}

    def at(node: fx.Node, reader: fx.Node) -> fx.Node:
        stage = reader.meta["stage"]
        if node not in local or node.meta["stage"] == stage:
            return node
        if (node, stage) not in copies:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: at(source, reader))
            copy = copies[node, stage] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
            copy.meta.update(val=node.meta["val"], origin=origin_of(reader), stage=stage)
        return copies[node, stage]

    originals = {node: (node.args, node.kwargs) for node in graph.nodes if node.op == "call_function"}
    redirected = {}
    for node, given in originals.items():
        if not local.isdisjoint(node.all_input_nodes):
            with graph.inserting_before(node):
                redirected[node] = fx.map_arg(given, lambda source: at(source, node))  # noqa: B023
    for node, (args, kwargs) in redirected.items():
        node.args, node.kwargs = args, kwargs
    graphs.remove_dead(graph)


def _terms(node: fx.Node) -> list[fx.Node]:
    """The terms that autograd added up."""
    sources = node.all_input_nodes
    if node.target is not aten.add.Tensor or node.kwargs or len(sources) != 2 or len(node.users) > 1:
        return [node]
    alike = all(
        describe(Role.GRADIENT, "", s.meta["val"]) == describe(Role.GRADIENT, "", node.meta["val"]) for s in sources
    )
    if not alike or not all(s.op == "call_function" and origin_of(s).backward for s in sources):
        return [node]
    return [term for source in sources for term in _terms(source)]


def _add_to_sums(plan: Plan, graph: fx.Graph) -> None:
    """Add each gradient to a pending sum, one for each stage that computes a term of it.

    A tied weight's terms stay on their stages. Each result is named `parameter@stage`.
    """
    results, last = graphs.results_of(graph), graph.output_node().prev
    for key in [key for key in results if key.role is Role.GRADIENT]:
        node, parameter = results.pop(key), plan.parameters[key.name]
        stages: dict[int, list[fx.Node]] = defaultdict(list)
        for term in _terms(node):
            stages[term.meta.get("stage", 0)].append(term)
        for stage, terms in stages.items():
            terms = sorted(terms) if len(stages) > 1 else [node]
            anchor = terms[-1] if terms[-1].op == "call_function" and origin_of(terms[-1]).backward else last
            name = f"{key.name}@{stage}"
            results[Key(Role.GRADIENT, name)] = add_to_sum(parameter, name, terms, anchor, stage=stage)
    graphs.set_results(graph, results)
    graphs.remove_dead(graph)


def add_to_sum(parameter: Parameter, name: str, terms: Sequence[fx.Node], anchor: fx.Node, **meta: int) -> fx.Node:
    """Add ops after `anchor` that add terms of a gradient to a new pending sum. Returns the last."""
    graph, total, following = anchor.graph, terms[0], anchor.next
    with graph.inserting_before(None):
        pending = graph.placeholder(f"pending_{parameter.name}")
    fake: Any = total.meta["val"].new_empty(total.meta["val"].shape, dtype=parameter.dtype)
    pending.meta.update(val=fake, value=describe(Role.PENDING, name, fake))
    with graph.inserting_before(following):
        for operands in [*((None, term) for term in terms[1:]), (pending, None)]:
            total = add_node(graph, aten.add.Tensor, *(operand or total for operand in operands), like=anchor)
            total.meta.update(meta, origin=replace(origin_of(anchor), backward=True))
    return total


def _weights(plan: Plan) -> tuple[tuple[tuple[str, ...], ...], ...]:
    """What each stage reads, by block. A parameter that this call does not use may turn up anywhere."""
    assert plan.staging
    outliner = Outliner(plan)
    mark_stages(outliner.graph, plan.staging)
    stages: list[dict[str, int]] = [{} for _ in plan.staging.placement]
    for node in outliner.nodes:
        for value in (value_of(source) for source in outliner.sources([node]) if source.op == "placeholder"):
            if value.role in (Role.WEIGHT, Role.PENDING):
                name = value.name if value.role is Role.WEIGHT else value.name.rpartition("@")[0]
                stages[node.meta["stage"]].setdefault(name, origin_of(node).block)
    unused = [name for name in plan.parameters if not any(name in stage for stage in stages)]
    grouped = []
    for stage in stages:
        groups = defaultdict(list)
        for name, block in (stage | dict.fromkeys(unused, -1)).items():
            groups[block].append(name)
        grouped.append(tuple(map(tuple, groups.values())))
    return tuple(grouped)
