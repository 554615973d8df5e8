"""Inserts the collectives that lead from the placements that ranks hold to those that regions need."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from ...ir import Axis, Collective, Kind, Owned, Parameter, Placements, Plan, Program, Role, Shard, Step, ops, value_of
from ...ir.arrange import arrange
from ...ir.aten import results_of, set_results
from ...ir.plan import Progress, kept_weights
from ...ir.rewrite import (
    add_handle,
    add_placeholder,
    add_results,
    add_start,
    add_wait,
    apply_to,
    new_graph,
    placeholders,
)
from ...ir.values import Key
from ..registry import register_pass
from .exchange import gather_weights, reduce_gradients


@register_pass("insert_collectives")
def insert_collectives(plan: Plan) -> None:
    """Gather each weight before it is read, reduce each gradient, and make buffers follow rank 0.

    Needs: regions, placements and the agreed order.
    Leaves: one collective for each weight and gradient, in the agreed order, each waited for at once.
    """
    for pp_rank, program in enumerate(plan.programs):
        held = plan.at(pp_rank) if plan.staging else plan
        _refresh_weights(held, program)
        _sync_buffers(plan, program)
        if program.forward and plan.staging:
            gather_weights(held, program.forward, gather_of)
            reduce_gradients(held, program, reduction_of)
        elif program.forward:
            _forward(plan, program.forward, program.backward)
            if program.backward:
                _backward(plan, program.backward)
    plan.progress |= Progress.COLLECTIVES


def gather_of(parameter: Parameter) -> Collective:
    kind = Kind.ALL_GATHER if isinstance(parameter.state.shard, Shard) else Kind.BROADCAST
    whole = parameter.state.having(Axis.SHARD, Placements().shard)
    return Collective(
        (Step(kind, Axis.SHARD),),
        (parameter.value(Role.WEIGHT, parameter.dtype, parameter.state),),
        (parameter.value(Role.WEIGHT, parameter.compute_dtype, whole),),
        parameter.compute_dtype,
        in_place=parameter.mirrored,
    )


def _is_sharded(parameter: Parameter) -> bool:
    return parameter.weight.shard != Placements().shard


def _in_order(plan: Plan) -> list[Parameter]:
    """Every parameter: those that forward uses, in that order, then the rest."""
    names = dict.fromkeys([*(name for group in plan.order.forward for name in group), *plan.parameters])
    return [plan.parameters[name] for name in names]


def _provide(old: fx.Node | None, new: fx.Node) -> None:
    if old is not None:
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)


def _gather(graph: fx.Graph, parameter: Parameter, reader: fx.Node | None) -> tuple[fx.Node, fx.Node]:
    collective = gather_of(parameter)
    start = add_start(graph, collective, [add_placeholder(graph, collective.operands[0])])
    (whole,) = add_wait(graph, start)
    _provide(reader, whole)
    return start, whole


def _cast_whole_weights(plan: Plan, graph: fx.Graph) -> None:
    """Cast each weight that is never gathered to its compute dtype, in the graph that reads it."""
    for key, node in placeholders(graph, Role.WEIGHT).items():
        parameter = plan.parameters[key.name]
        if parameter.dtype != parameter.compute_dtype and not parameter.mirrored and not _is_sharded(parameter):
            node.meta["value"] = replace(value_of(node), dtype=parameter.dtype)
            apply_to(node, ops.Cast(parameter.compute_dtype))


def _refresh_weights(plan: Plan, program: Program) -> None:
    for parameter in _in_order(plan):
        if parameter.mirrored:
            graph = program.refresh = program.refresh or new_graph()
            collective = gather_of(parameter)
            with graph.inserting_before(graph.output_node()):
                start = add_start(graph, collective, [add_placeholder(graph, collective.operands[0])])
            add_results(graph, {collective.handle.key: start})


def _sync_buffers(plan: Plan, program: Program) -> None:
    steps = tuple(Step(Kind.BROADCAST, axis) for axis in Axis if plan.mesh.size(axis) > 1)
    if not steps or not plan.buffers:
        return
    source = Placements(**{step.axis.value: Owned((0,)) for step in steps})
    graph = program.sync_buffers = new_graph()
    for dtype in dict.fromkeys(value.dtype for value in plan.buffers.values()):
        values = [value for value in plan.buffers.values() if value.dtype == dtype]
        operands = tuple(replace(value, placements=source) for value in values)
        results = tuple(replace(value, placements=Placements()) for value in values)
        assert dtype is not None
        collective = Collective(steps, operands, results, dtype, in_place=True)
        start = add_start(graph, collective, [add_placeholder(graph, value) for value in operands])
        add_results(graph, {value_of(node).key: node for node in add_wait(graph, start)})


def _forward(plan: Plan, graph: fx.Graph, backward: fx.Graph | None) -> None:
    _cast_whole_weights(plan, graph)
    readers = placeholders(graph, Role.WEIGHT)
    later = placeholders(backward, Role.WEIGHT) if backward else {}
    used, kept = {name for group in plan.order.forward for name in group}, kept_weights(plan)
    saved, sequence = {}, []
    with graph.inserting_before(graph.output_node()):
        for parameter in _in_order(plan):
            key = Key(Role.WEIGHT, parameter.name)
            if parameter.mirrored:
                _provide(readers.get(key), *add_wait(graph, add_handle(graph, gather_of(parameter))))
            elif _is_sharded(parameter) and parameter.name in used:
                start, whole = _gather(graph, parameter, readers.get(key))
                sequence.append(start)
                if parameter.name in kept and key in later:
                    saved[key], later[key].meta["kept"] = whole, True
    add_results(graph, saved)
    arrange(graph, sequence)


def _backward(plan: Plan, graph: fx.Graph) -> None:
    _cast_whole_weights(plan, graph)
    readers, results, kept = placeholders(graph, Role.WEIGHT), results_of(graph), kept_weights(plan)
    unseen = [name for name, parameter in reversed(plan.parameters.items()) if parameter.trainable]
    sequence, delivered = [], set()
    with graph.inserting_before(graph.output_node()):
        for reads, completes in (*plan.order.backward, ((), unseen)):
            for name in reads:
                if _is_sharded(plan.parameters[name]) and name not in kept:
                    sequence.append(_gather(graph, plan.parameters[name], readers.get(Key(Role.WEIGHT, name)))[0])
            for name in completes:
                if name not in delivered:
                    delivered.add(name)
                    sequence += _deliver(plan, graph, plan.parameters[name], results)
    set_results(graph, results)
    arrange(graph, sequence)


def _deliver(plan: Plan, graph: fx.Graph, parameter: Parameter, results: dict[Key, fx.Node]) -> list[fx.Node]:
    """Put a parameter's final gradient among the results. Returns the start of its reduction, if it needs one."""
    local = parameter.value(Role.GRADIENT, parameter.compute_dtype, plan.unreduced)
    node = results.pop(local.key, None) or graph.call_function(ops.absent, (local,))  # type: ignore[arg-type]
    if plan.accumulates:
        pending = add_placeholder(graph, replace(local, role=Role.PENDING, dtype=parameter.dtype))
        node = graph.call_function(ops.accumulate, (pending, node))
    collective = reduction_of(plan, parameter, node)
    if not plan.reduces:
        results[Key(Role.PENDING, parameter.name)] = node
    elif collective.steps:
        start = add_start(graph, collective, [node])
        (results[local.key],) = add_wait(graph, start)
        return [start]
    else:
        exact = value_of(node).dtype == parameter.dtype
        results[local.key] = node if exact else apply_to(node, ops.Cast(parameter.dtype))
    return []


def reduction_of(plan: Plan, parameter: Parameter, gradient: fx.Node) -> Collective:
    steps = []
    if plan.mesh.shard > 1 and parameter.tied:
        steps.append(Step(Kind.ALL_REDUCE, Axis.SHARD))
    elif plan.mesh.shard > 1:
        steps.append(Step(Kind.REDUCE_SCATTER if isinstance(parameter.state.shard, Shard) else Kind.REDUCE, Axis.SHARD))
    if plan.mesh.replica > 1:
        steps.append(Step(Kind.ALL_REDUCE, Axis.REPLICA))
    value = value_of(gradient)
    result = parameter.value(Role.GRADIENT, parameter.dtype, parameter.state)
    stays_whole = plan.mesh.shard == 1 or parameter.tied or parameter.gradient != parameter.state
    in_place = stays_whole and value.dtype == parameter.dtype and not parameter.layout(plan.mesh).dim
    return Collective(tuple(steps), (value,), (result,), parameter.reduce_dtype, in_place=in_place)
