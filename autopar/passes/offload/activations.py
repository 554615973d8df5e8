"""Offload of the activations that forward saves for backward."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ...ir import Collective, Plan, Role, Value, calls, ops, value_of
from ...ir.aten import results_of
from ...ir.bundles import Phase
from ...ir.pipeline import body_name
from ...ir.rewrite import add_results, add_start, add_wait, placeholders
from ...ir.values import Key, Storage, evaluate
from ..registry import register_pass

#: The values that view each block of memory.
Blocks = dict[Storage, list[Value]]


@register_pass("offload_activations")
def offload_activations(plan: Plan) -> None:
    """Copy what each layer saves to host memory while the next one runs, and back while the one before its reader runs.

    Needs: graphs in their final order, without frees.
    Leaves: a copy each way for each block of memory. Outside a pipeline, what backward begins with stays.
    """
    if "activations" not in plan.strategy.offload or plan.trace is None:
        return
    for program in plan.programs:
        if program.forward and program.backward and not program.bodies:
            _offload(plan, program.forward, [program.backward], ())
    stages = list(plan.stages)
    for index, stage in enumerate(stages if plan.trains else ()):
        assert plan.staging
        bodies = plan.programs[plan.staging.placement[index]].bodies
        names = (body_name(index, phase) for phase in (Phase.BACKWARD, Phase.INPUT_GRAD))
        readers = [bodies[name] for name in names if name in bodies]
        moved = _offload(plan, bodies[body_name(index, Phase.FORWARD)], readers, stage.forward_sends)
        stages[index] = replace(stage, saved=tuple(replace(v, on_host=v.key in moved) for v in stage.saved))
    plan.stages = tuple(stages)


def _offload(plan: Plan, forward: fx.Graph, backwards: Sequence[fx.Graph], sent: Collection[Value]) -> set[Key]:
    """Rewrite a forward and each form of its backward. Returns the values that wait on the host."""
    layers, results = _layers(forward), results_of(forward)
    ends = [_after(layer[-1]) for layer in layers]
    wanted = {key for graph in backwards for key in placeholders(graph, Role.ACTIVATION)} & results.keys()
    saved = [value_of(node) for key, node in results.items() if key in wanted]
    held = _held_anyway(plan, forward) | {value.storage.name for value in sent if value.storage}
    blocks: Blocks = defaultdict(list)
    for value in saved:
        if value.dtype and value.storage and value.storage.name not in held:
            blocks[value.storage].append(value)
    batches: list[Blocks] = [{} for _ in layers]
    for block, values in blocks.items():
        made_in = bisect.bisect(ends, max(results[value.key] for value in values))
        if made_in < len(layers):  # what a transfer delivers after the last layer stays
            batches[made_in][block] = values
    if not plan.stages:
        _keep_last(plan, batches)
    _store(plan, forward, ends, batches)
    moved = {block: values for batch in batches for block, values in batch.items()}
    for graph in backwards:
        _load(plan, graph, moved)
    return {value.key for values in moved.values() for value in values}


def _layers(graph: fx.Graph) -> list[list[fx.Node]]:
    """The nodes that run regions, by layer."""
    runs: list[Any] = calls(graph, ops.run)
    return [list(layer) for _, layer in itertools.groupby(runs, lambda run: run.args[0].layer)]


def _held_anyway(plan: Plan, forward: fx.Graph) -> set[str]:
    """The memory that the script or eager code refers to, and may edit."""
    assert plan.trace
    values = [value_of(node) for key, node in results_of(forward).items() if key.role is Role.OUTPUT]
    for run in calls(forward, ops.run):
        region: Any = run.args[0]
        values += () if isinstance(region.body, fx.Graph) else (*region.operands, *region.results)
    operands = {node.name for node in plan.trace.graph.find_nodes(op="placeholder")}
    return operands | {value.storage.name for value in values if value.storage}


def _keep_last(plan: Plan, batches: list[Blocks]) -> None:
    """Leave out the last layers, as far as they save what the largest does: backward would ask for those at once."""
    assert plan.trace
    sizes = [sum(evaluate(block.nbytes, plan.trace.example_sizes) for block in batch) for batch in batches]
    room = max(sizes, default=0)
    for batch, size in zip(reversed(batches), reversed(sizes)):
        if room <= 0:
            break
        room -= size
        batch.clear()


def _copy(plan: Plan, blocks: Blocks, to_host: bool) -> Collective:
    values = [value for each in blocks.values() for value in each]
    operands, results = (tuple(replace(value, on_host=flag) for value in values) for flag in (not to_host, to_host))
    stream = (ops.TO_HOST if to_host else ops.TO_DEVICE) if plan.strategy.overlap else ops.COMPUTE
    return Collective((), operands, results, torch.uint8, stream)


def _after(run: fx.Node) -> fx.Node:
    """The first node after one that runs a region, and after those that take its results."""
    following = run.next
    while following.target is operator.getitem:
        following = following.next
    return following


def _store(plan: Plan, graph: fx.Graph, ends: list[fx.Node], batches: list[Blocks]) -> None:
    nodes = results_of(graph)
    for index, batch in enumerate(batches):
        if batch:
            collective = _copy(plan, batch, to_host=True)
            with graph.inserting_before(ends[index]):
                handle = add_start(graph, collective, [nodes[value.key] for value in collective.operands])
            with graph.inserting_before(ends[min(index + plan.strategy.overlap, len(ends) - 1)]):
                add_results(graph, {value_of(node).key: node for node in add_wait(graph, handle)})


def _load(plan: Plan, graph: fx.Graph, blocks: Blocks) -> None:
    layers, nodes = _layers(graph), placeholders(graph, Role.ACTIVATION)
    starts = [*(layer[0] for layer in layers), graph.output_node()]  # the half of a backward hands some on
    starts[0] = min([starts[0], *(user for node in nodes.values() for user in node.users)])  # a transfer may read one
    batches: list[Blocks] = [{} for _ in starts]
    for block, values in blocks.items():
        if values := [value for value in values if value.key in nodes]:
            readers = (user for value in values for user in nodes[value.key].users)
            batches[bisect.bisect(starts, min(readers)) - 1][block] = values
    for index, batch in enumerate(batches):
        if batch:
            collective = _copy(plan, batch, to_host=False)
            stored = [nodes[value.key] for value in collective.operands]
            with graph.inserting_before(starts[max(index - plan.strategy.overlap, 0)]):
                handle = add_start(graph, collective, stored)
            with graph.inserting_before(starts[index]):
                for node, value, loaded in zip(stored, collective.operands, add_wait(graph, handle)):
                    node.meta["value"] = value
                    node.replace_all_uses_with(loaded, lambda user: user is not handle)  # noqa: B023
