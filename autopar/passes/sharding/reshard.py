"""Decides which gathered weights are kept for their next reader, and which are freed and gathered again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from ...ir import Plan, Program, Role, calls, ops, value_of
from ...ir.bundles import Phase
from ...ir.pipeline import body_name
from ...ir.rewrite import add_placeholder, add_results, placeholders
from ..registry import register_pass


@register_pass("reshard_weights")
def reshard_weights(plan: Plan) -> None:
    """Under ZeRO-3, keep gathered the weights that are read again soonest, as far as memory allows, and no others.

    Needs: placements, and the agreed order with its spare memory.
    Leaves: `plan.kept`. Forward hands those weights to backward, and a schedule to the bodies that it calls. Every
    graph takes the other sharded weights for itself.
    """
    kept = _kept_between_calls(plan) if plan.stages else _kept_for_backward(plan)
    plan.kept = frozenset(name for name in kept if plan.parameters[name].sharded)
    for program in plan.programs:
        if program.forward and program.bodies:
            _hand_to_bodies(plan, program.forward, program)
        elif program.forward and program.backward:
            _hand_to_backward(plan, program.forward, program.backward)


def _within(plan: Plan, names: Iterable[str], room: int) -> Iterator[str]:
    """The first of these weights, as many as fit."""
    for name in dict.fromkeys(names):
        room -= plan.parameters[name].nbytes
        if room < 0:
            break
        yield name


def _kept_for_backward(plan: Plan) -> set[str]:
    """The weights that backward would ask for at once.

    Spare memory keeps those that it asks for next. Every byte saves as much, and these are held for the least time.
    """
    first, *later = [access.reads for access in plan.order.backward if access.reads] or [()]
    kept = {*first, *_within(plan, itertools.chain(*later), plan.order.spare or 0)}
    return kept.intersection(itertools.chain(*plan.order.forward))


def _kept_between_calls(plan: Plan) -> set[str]:
    """All weights, or under a memory limit those that bodies read first: nothing would hide a gather of those."""
    assert plan.staging
    if plan.order.spare is None:
        return set(plan.parameters)
    kept: set[str] = set()
    for pp_rank in range(plan.mesh.pipeline):
        names = (body_name(stage, phase) for stage in plan.staging.stages_at(pp_rank) for phase in Phase)
        by_depth = itertools.zip_longest(*(plan.order.bodies.get(name, ()) for name in names), fillvalue=())
        wanted = (name for groups in by_depth for group in groups for name in group)
        kept.update(_within(plan, wanted, plan.order.spare))
    return kept


def _hand_to_backward(plan: Plan, forward: fx.Graph, backward: fx.Graph) -> None:
    held, saved = placeholders(forward, Role.WEIGHT), {}
    readers = {key.name: node for key, node in placeholders(backward, Role.WEIGHT).items()}
    for name in itertools.chain(*plan.order.forward):
        if name in plan.kept and name in readers:
            value, readers[name].meta["kept"] = value_of(readers[name]), True
            saved[value.key] = held.get(value.key) or add_placeholder(forward, value)
    add_results(forward, saved)


def _hand_to_bodies(plan: Plan, schedule: fx.Graph, program: Program) -> None:
    freed = {name for name, parameter in plan.parameters.items() if parameter.sharded} - plan.kept
    if not freed:
        return
    for pack in calls(schedule, ops.pack):
        signature: Any = pack.args[0]
        nodes = [node for node in ops.operands_of(pack) if value_of(node).name not in freed]
        pack.args = (replace(signature, operands=tuple(map(value_of, nodes))), *nodes)
    for key, node in placeholders(schedule, Role.WEIGHT).items():
        if key.name in freed:
            schedule.erase_node(node)
    for body in program.bodies.values():
        for key, node in placeholders(body, Role.WEIGHT).items():
            node.meta["kept"] = key.name not in freed
