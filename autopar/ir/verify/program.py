"""The rules that a program's graphs owe to each other and to the model."""

from __future__ import annotations

from collections import Counter

from torch import fx

from .. import ops
from ..aten import results_of
from ..ops import collective_of, value_of
from ..placement import Partial, Replicate, Shard
from ..plan import Plan, Program, Progress
from ..rewrite import calls, gathers, placeholders
from ..values import Key, Role
from .graph import Broken


def check_parameters(plan: Plan) -> None:
    """Raise `Broken` if a parameter is cut in a way that the runtime would not follow."""
    for parameter in plan.parameters.values():
        state = parameter.state
        if isinstance(state.replica, Shard) or isinstance(state.pipeline, Shard):
            raise Broken(parameter.name, "placements agree", "only the shard axis can cut a parameter")
        split = plan.split_of(parameter.name) or Replicate()
        if {state.tensor, parameter.weight.tensor, parameter.gradient.tensor} != {split}:
            raise Broken(parameter.name, "placements agree", "along the tensor axis, it is not as its layer is split")
        if isinstance(state.shard, Shard) and (plan.mesh.folded(state).shard == 1 or not plan.is_cut):
            detail = "it is cut, but stays whole without a shard axis, and until the stages and the splits are known"
            raise Broken(parameter.name, "placements agree", detail)
        for what, placements in (("weight", parameter.weight), ("gradient", parameter.gradient)):
            if isinstance(placements.shard, Shard) and placements.shard != state.shard:
                detail = f"its {what} is placed as {placements.shard}, and its state as {state.shard}"
                raise Broken(parameter.name, "placements agree", detail)


def check_program(plan: Plan, program: Program) -> None:
    """Raise `Broken` if a program's graphs disagree with each other or with the plan.

    In a pipeline, `plan` is the view of the program's pipeline rank.
    """
    entries = program.entries()
    ran = [node for graph in entries.values() for node in calls(graph, ops.run)]
    for position, region in enumerate(program.regions):
        if position >= len(ran) or ran[position].args[0] is not region:
            raise Broken(repr(region), "regions run in order", "it is missing or out of its place")
    if len(ran) > len(program.regions):
        raise Broken(ran[-1], "regions run in order", "it is not among the program's regions")

    if program.forward and plan.trace:
        delivered = results_of(program.forward) | (results_of(program.backward) if program.backward else {})
        for key in plan.trace.results:
            if key.role is not Role.GRADIENT and key not in delivered:
                raise Broken("output", "results are delivered", f"{key} is not returned")
    if program.forward and program.backward:
        saved = results_of(program.forward)
        for key, node in placeholders(program.backward).items():
            expected = key.role is Role.ACTIVATION or node.meta.get("kept")
            if expected and (key not in saved or value_of(saved[key]) != value_of(node)):
                raise Broken(node, "results are delivered", f"forward does not save {key} as backward reads it")
    if Progress.COLLECTIVES not in plan.progress:
        return

    for graph in entries.values():
        for key, node in placeholders(graph, Role.WEIGHT).items():
            parameter, value = plan.parameters[key.name], value_of(node)
            held = [(each.placements, each.dtype, each.on_host) for each in (parameter.updated(), parameter.resting())]
            if (value.placements, value.dtype, value.on_host) not in held and not node.meta.get("kept"):
                raise Broken(node, "placements agree", f"a rank does not hold {key} as {value.placements}")
    for body in program.bodies.values():
        for key, node in placeholders(body, Role.WEIGHT).items():
            parameter = plan.parameters[key.name]  # reading a part that is to be gathered waits for its refresh
            if parameter.mirrored and not parameter.sharded and not node.meta.get("kept"):
                raise Broken(node, "weights are never stale", f"a body reads {key} without waiting for its refresh")
    started = [collective_of(node) for node in calls(program.refresh, ops.start)] if program.refresh else []
    if program.forward:
        awaited = [collective_of(node) for node in placeholders(program.forward, Role.HANDLE).values()]
        for collective in set(started) ^ set(awaited):
            raise Broken(collective.names[0], "each start is waited for once", "refresh and forward differ on it")
    refreshed = Counter(name for collective in started for name in collective.names)
    for name, parameter in plan.parameters.items():
        if parameter.mirrored and refreshed[name] != 1:
            raise Broken(name, "weights are never stale", f"it is refreshed {refreshed[name]} times after an update")
    synced = results_of(program.sync_buffers) if program.sync_buffers else {}
    for name, value in plan.buffers.items():
        if plan.mesh.world_size > 1 and value.key not in synced:
            raise Broken(name, "results are delivered", "this buffer does not follow rank 0")
    if program.backward:
        _check_gradients(plan, program.backward)
    elif program.forward and plan.trains:
        _check_gradients(plan, program.forward)
    _check_gathers(plan, program)


def _check_gathers(plan: Plan, program: Program) -> None:
    """Check that each graph gathers every sharded weight that the `Order` names, unless it is kept for that graph.

    A rank takes part in gathering a weight even if only another rank's graph reads it.
    """
    for graph_name, graph in program.computing().items():
        held = {name for node in gathers(graph) for name in collective_of(node).names}
        held |= {key.name for key, node in placeholders(graph, Role.WEIGHT).items() if node.meta.get("kept")}
        for name in (name for access in plan.order.accesses(graph_name) for name in access.reads):
            # A schedule gathers what is kept, and its bodies the rest. Otherwise forward gathers all.
            due = (name in plan.kept or not program.bodies) if graph is program.forward else name not in plan.kept
            if due and name not in held and plan.parameters[name].sharded:
                raise Broken(name, "ranks issue the same sequence", "other ranks gather it, and this graph does not")


def _check_gradients(plan: Plan, graph: fx.Graph) -> None:
    results = results_of(graph)
    for name, parameter in plan.parameters.items():
        if not parameter.trainable:
            continue
        key = Key(Role.GRADIENT if plan.reduces else Role.PENDING, name)
        if key not in results:
            raise Broken("output", "each gradient is delivered", f"{key} is not returned")
        value = value_of(results[key])
        if plan.reduces and value.placements != parameter.state:
            rule = "each gradient is reduced once" if Partial() in (value.placements or ()) else "placements agree"
            raise Broken(results[key], rule, f"{key} is delivered as {value.placements}, not {parameter.state}")
        if plan.reduces and value.on_host != parameter.state_on_host:
            raise Broken(
                results[key], "placements agree", f"{key} is not delivered in the memory that its update is in"
            )
        if value.dtype != parameter.dtype:
            raise Broken(results[key], "dtypes agree", f"{key} is delivered as {value.dtype}, not {parameter.dtype}")
    for node in placeholders(graph, Role.PENDING).values():
        if not any(user.target is ops.accumulate for user in node.users):
            raise Broken(node, "each gradient is delivered", "a pending gradient is dropped")
