"""Writes each pipeline rank's row of the schedule out as a graph."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import fx

from ... import schedules
from ...cost.hardware import default_hardware
from ...cost.pipeline import StageModel
from ...ir import Owned, Placements, Plan, Role, Value, value_of
from ...ir.pipeline import (
    PHASES,
    Directive,
    Message,
    PipelineTask,
    Staging,
    Verb,
    body_name,
    bundle,
    messages_of,
    signature,
)
from ...ir.rewrite import add_placeholder, add_results, add_run, new_graph
from ...ir.values import Key
from ...schedules import Action, ActionKind, Schedule
from ..registry import register_pass
from .bodies import list_regions
from .request import default_schedule, is_auto, schedule_name

_VERBS = dict(zip((ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD, ActionKind.WEIGHT_GRAD), PHASES))


@register_pass("order_schedule")
def order_schedule(plan: Plan) -> None:
    """Give each pipeline rank its row of the schedule, with every send, receive and wait.

    Needs: the stages' bodies.
    Leaves: a forward graph that runs the whole step on whole weights, and returns the unreduced gradients.
    """
    if not plan.staging or not plan.stages:
        return
    if plan.trains and not plan.staging.settled:
        plan.staging = _settle(plan, plan.staging)
    schedule = schedule_of(plan)
    for pp_rank, program in enumerate(plan.programs):
        row = _Row(plan, plan.staging, pp_rank)
        program.forward = row.write(list(schedule.actions(pp_rank)))
        program.bodies = {name: graph for name, graph in program.bodies.items() if name in row.called}
        list_regions(program)


def schedule_of(plan: Plan) -> Schedule:
    """The lowered schedule that a plan follows."""
    assert plan.staging
    if plan.trains:
        return plan.staging.schedule
    return schedules.lower(schedules.forward_only(plan.staging.placement, plan.microbatches))


def _settle(plan: Plan, staging: Staging) -> Staging:
    """Choose the schedule, and write out its communication.

    Under ZeRO-3 a pipeline rank keeps all its stages gathered through the step, or as many as fit `memory_limit`.
    """
    strategy, ranks = plan.strategy, plan.mesh.pipeline
    limit = int(strategy.memory_limit) - staging.reserve if strategy.memory_limit else math.inf
    model, chunks = StageModel(plan, plan.hardware or default_hardware()), len(staging.placement) // ranks
    most = max(len(staging.stages_at(pp_rank)) for pp_rank in range(ranks))
    gathers = strategy.zero == 3 and plan.mesh.shard > 1 and not (staging.schedule and staging.schedule.lowered)
    for resident in range(most, 0, -1) if gathers else [most]:
        schedule = staging.schedule
        if is_auto(strategy):
            schedule = model.fastest(limit, resident)
        elif schedule is None:
            name = schedule_name(strategy) or default_schedule(chunks)
            schedule = schedules.generate(name, ranks, plan.microbatches, chunks)
        if (estimate := model.peak(schedule, resident)) <= limit:
            break
    lowered = schedules.lower(schedule, resident if gathers else None, seconds=model.seconds)
    return replace(staging, schedule=lowered, settled=True, estimate=estimate)


class _Row:
    def __init__(self, plan: Plan, staging: Staging, pp_rank: int) -> None:
        self.plan, self.staging, self.pp_rank = plan, staging, pp_rank
        self.graph, self.nodes = new_graph(), dict[Key, fx.Node]()
        self.called: set[str] = set()
        self.in_flight: dict[int, deque[Message]] = defaultdict(deque)  # by peer

    def write(self, actions: Sequence[Action]) -> fx.Graph:
        staging, parameters = self.staging, self.plan.at(self.pp_rank).parameters
        unreduced = set(staging.stages_at(self.pp_rank))
        owed = {name: None for name, parameter in parameters.items() if parameter.trainable and self.plan.trains}
        self.emit(PipelineTask(Verb.FEED))
        for action in actions:
            stage, kind, microbatch = action
            if kind in _VERBS:
                self.compute(PipelineTask(_VERBS[kind], stage, microbatch or 0))
            elif kind is ActionKind.UNSHARD:
                self.pack(stage)
            elif kind is ActionKind.REDUCE_GRAD:
                unreduced.remove(stage)
                later = {name for other in unreduced for name in staging.weights_of(other)}
                ready = [name for name in reversed(staging.weights_of(stage)) if name in owed and name not in later]
                self.take(stage, [name for name in ready if parameters[name].state.pipeline == Owned((self.pp_rank,))])
            elif kind is not ActionKind.RESHARD:  # a bundle of weights is freed after its last reader
                self.post(action)
        # Pipeline ranks reduce the weights that they share last, and all in one order.
        self.take(-1, [name for name in owed if Key(Role.GRADIENT, name) not in self.nodes])
        self.emit(PipelineTask(Verb.COLLECT))
        for messages in self.in_flight.values():
            for message in messages:
                self.call(PipelineTask(Verb.WAIT, message=message))
        add_results(self.graph, {key: node for key, node in self.nodes.items() if key.role is Role.GRADIENT})
        return self.graph

    def emit(self, task: PipelineTask, operands: Iterable[Value] = (), results: Iterable[Value] = ()) -> None:
        directive = Directive(str(task), tuple(operands), tuple(results), task)  # type: ignore[arg-type]
        for node in add_run(self.graph, directive, [self.nodes[value.key] for value in directive.operands]):
            self.nodes[value_of(node).key] = node

    def call(self, task: PipelineTask) -> None:
        self.emit(task, *signature(task, self.staging, self.pp_rank, self.plan.trains))

    def pack(self, stage: int) -> None:
        names = self.staging.weights_of(stage)
        parameters = [self.plan.parameters[name] for name in names]
        values = [p.value(Role.WEIGHT, p.compute_dtype, Placements(pipeline=p.state.pipeline)) for p in parameters]
        for value in values:
            self.nodes[value.key] = self.nodes.get(value.key) or add_placeholder(self.graph, value)
        self.emit(PipelineTask(Verb.PACK, stage, names=names), values, [bundle(f"weights_{stage}")])

    def take(self, stage: int, names: Sequence[str]) -> None:
        if names:
            self.emit(
                PipelineTask(Verb.TAKE, stage, names=tuple(names)), (), [self.plan.summed(name) for name in names]
            )

    def post(self, action: Action) -> None:
        sends = action.kind in (ActionKind.SEND_F, ActionKind.SEND_B)
        send = action if sends else action.other_end
        message = Message(send.stage, send.kind is ActionKind.SEND_B, send.microbatch or 0)
        self.in_flight[self.staging.ends(message)[sends]].append(message)
        self.call(PipelineTask(Verb.SEND if sends else Verb.RECEIVE, message=message))

    def compute(self, task: PipelineTask) -> None:
        read, _ = messages_of(task, len(self.staging.placement))
        if read and bundle(read).key not in self.nodes:
            # Transfers with one peer end in order, so the sends before this receive are done, and can be freed.
            queue = self.in_flight[self.staging.placement[read.stage]]
            while bundle(read).key not in self.nodes:
                self.call(PipelineTask(Verb.WAIT, message=queue.popleft()))
        self.called.add(body_name(task.stage, task.verb))
        self.call(task)
