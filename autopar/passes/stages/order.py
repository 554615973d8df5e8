"""Chooses a pipeline's schedule, and gives each pipeline rank its row."""

from __future__ import annotations

import math
from dataclasses import replace

from ... import schedules
from ...cost.hardware import default_hardware
from ...cost.pipeline import StageModel
from ...ir import Plan
from ...ir.pipeline import Staging
from ...schedules import Schedule
from ..registry import register_pass
from ..sharding.zero import with_placements
from .bodies import list_regions
from .request import default_schedule, schedule_name, searches_schedule
from .row import RowWriter


@register_pass("order_schedule")
def order_schedule(plan: Plan) -> None:
    """Give each pipeline rank its row of the schedule, with every send, receive and wait.

    Needs: the stages' bodies.
    Leaves: a forward graph that runs the whole step on whole weights, and returns the unreduced gradients.
    The order in which each body reads its weights.
    """
    if not plan.staging or not plan.stages:
        return
    if plan.trains and not plan.staging.settled:
        plan.staging = _settle(plan, plan.staging)
    schedule = schedule_of(plan)
    for pp_rank, program in enumerate(plan.programs):
        row = RowWriter(plan, plan.staging, pp_rank)
        program.forward = row.write(list(schedule.actions(pp_rank)))
        program.bodies = {name: graph for name, graph in program.bodies.items() if name in row.called}
        list_regions(program)
    bodies = {name: graph for program in plan.programs for name, graph in program.bodies.items()}
    plan.order = replace(plan.order.with_bodies(bodies), spare=0 if plan.staging.by_layer else None)


def schedule_of(plan: Plan) -> Schedule:
    """The lowered schedule that a plan follows."""
    assert plan.staging
    if plan.trains:
        return plan.staging.schedule
    forwards = schedules.forward_only(plan.staging.placement, plan.microbatches)
    return schedules.lower(forwards, ahead=plan.strategy.prefetch)


def _settle(plan: Plan, staging: Staging) -> Staging:
    """Choose the schedule, and write out its communication.

    Under ZeRO-3 a pipeline rank keeps all its stages gathered through the step, or as many as fit `memory_limit`. If
    not even one does, its bodies gather layer by layer.
    """
    strategy, ranks = plan.strategy, plan.mesh.pipeline
    limit = int(strategy.memory_limit) - staging.reserve if strategy.memory_limit else math.inf
    model = StageModel(with_placements(plan), plan.hardware or default_hardware())
    chunks = len(staging.placement) // ranks
    most = max(len(staging.stages_at(pp_rank)) for pp_rank in range(ranks))
    options, searches = [most], searches_schedule(strategy, staging)
    if plan.gathers:
        options += [0] if staging.schedule and staging.schedule.lowered else range(most - 1, -1, -1)
    for resident in options:
        schedule = staging.schedule
        if searches:
            schedule = model.fastest(limit, resident)
        elif schedule is None:
            name = schedule_name(strategy) or default_schedule(chunks)
            schedule = schedules.generate(name, ranks, plan.microbatches, chunks)
        if (estimate := model.peak(schedule, resident)) <= limit:
            break
    bound = resident if 0 < resident < most else None
    lowered = schedules.lower(schedule, bound, seconds=model.seconds, ahead=strategy.prefetch)
    may_make_room = searches and strategy.memory_limit and strategy.recompute == "auto"
    forgone = model.faster_than(schedule) if may_make_room else ()
    return replace(staging, schedule=lowered, settled=True, estimate=estimate, by_layer=not resident, forgone=forgone)
