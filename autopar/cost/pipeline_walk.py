"""Follows each pipeline rank through its schedule, for one simulation of them all."""

from __future__ import annotations

from typing import Any

from ..ir import Plan, Region, Role, ops
from ..ir.pipeline import PHASES, Directive, Message, PipelineTask, Verb, body_name, messages_of
from ..ir.rewrite import placeholders
from ..ir.values import Key, evaluate
from . import simulator
from .memory import Allocation, Optimizer, Use
from .pipeline import link_of
from .regions import RegionCosts
from .walk import Walk

Bundle = dict[Key, Allocation | None]


def walk_pipeline(plan: Plan, costs: RegionCosts, optimizer: Optimizer) -> tuple[list[Walk], float]:
    """Walk every pipeline rank.

    Returns the walks, and the seconds for which the schedule leaves a rank idle on average, however fast the links.
    """
    walks = [_PipelineRank(plan, costs, optimizer, pp_rank) for pp_rank in range(plan.mesh.pipeline)]
    for walk in walks:
        walk.step()
    timeline = simulator.simulate(cell for walk in walks for cell in walk.cells)
    return list(walks), timeline.makespan - sum(timeline.busy.values()) / len(walks)


class _PipelineRank(Walk):
    def __init__(self, plan: Plan, costs: RegionCosts, optimizer: Optimizer, pp_rank: int) -> None:
        super().__init__(plan, costs, optimizer, plan.at(pp_rank).parameters.values(), pp_rank)
        self.program, self.link = plan.programs[pp_rank], link_of(plan, costs.hardware)
        self.handlers |= {ops.run: self.perform, ops.free: self.release}
        self.sums: Bundle = {}
        self.outputs: list[Allocation | None] = []
        self.cells: list[simulator.Task] = []
        trace = plan.trace
        rows = costs.sizes[trace.whole_rows] if trace and trace.whole_rows else 1
        self.filled = rows * plan.mesh.pipeline  # later microbatches are empty

    def step(self) -> None:
        program, trains = self.program, self.plan.trains
        given: dict[Key, Any] = self.graph(program.refresh, {}) if program.refresh and trains else {}
        if program.forward is None:
            return
        for key, node in placeholders(program.forward, Role.HANDLE).items():
            given[key] = given.get(key) or self.settled(node)
        kept = self.graph(program.forward, given)
        if program.backward:
            for key, node in placeholders(program.backward, Role.PENDING).items():
                kept[key] = self.new(Use.GRADIENTS, int(ops.value_of(node).nbytes))
            kept = self.graph(program.backward, kept)
        if trains:
            self.update()
        self.release(kept, *self.outputs)

    def release(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, dict):
                self.release(*value.values())
                value.clear()
            elif isinstance(value, Allocation):
                self.ledger.release(value)

    def share(self, block: Allocation | None) -> Allocation | None:
        return block and self.ledger.hold(block)

    def perform(self, region: Region, *operands: Any) -> list[Any]:
        if not isinstance(region, Directive):
            return self.region(region, *operands)
        task = region.body
        if task.verb in PHASES:
            return self.call(task, *operands)
        if task.message:
            return self.transfer(task.verb, task.message, *operands)
        if task.verb is Verb.PACK:
            return [{value.key: self.share(block) for value, block in zip(region.operands, operands)}]
        if task.verb is Verb.TAKE:
            return [self.sums.pop(Key(Role.PENDING, name), None) for name in task.names]
        self.exchange(task.verb)
        return []

    def call(self, task: PipelineTask, _: Bundle, *bundles: Bundle) -> list[Bundle]:
        stage, before = self.plan.stages[task.stage], self.computation_seconds
        read, left = messages_of(task, len(self.plan.stages))
        forward, results = task.verb is Verb.FORWARD, dict[Key, Any]()
        if task.microbatch < self.filled:
            given = {key: self.share(block) for bundle in bundles for key, block in bundle.items()}
            self.release(*bundles)
            if task.verb in (Verb.BACKWARD, Verb.WEIGHT_GRAD):
                keys = [Key(Role.PENDING, name) for name in stage.gradients]
                given |= {key: self.sums.pop(key, None) for key in keys}
            results = self.graph(self.program.bodies[body_name(task.stage, task.verb)], given)
            self.release(given)
        kept = stage.saved if forward else stage.deferred if task.verb is Verb.INPUT_GRAD else ()
        handed = [stage.sends(not forward), kept] if left else [kept]
        made = [{value.key: self.share(results.get(value.key)) for value in values} for values in handed]
        for key, block in results.items():
            if key.role is Role.GRADIENT:
                self.sums[Key(Role.PENDING, key.name)] = self.share(block)
            elif key.role is Role.OUTPUT:
                self.outputs.append(self.share(block))
        self.release(results)
        self.cells.append(
            simulator.Task(left or task, self.rank, self.computation_seconds - before, [read] * bool(read))
        )
        return made

    def transfer(self, verb: Verb, message: Message, bundle: Bundle | None = None) -> list[Bundle]:
        """Walk a send, a receive, or the wait for one. A transfer's handle is the bundle that it holds on to."""
        assert self.plan.staging
        sender, receiver = self.plan.staging.ends(message)
        if verb is Verb.WAIT:
            self.ledger.now = self.task(ops.COMPUTE, 0, [(message, "arrived")])
            return [{key: self.share(block) for key, block in (bundle or {}).items()}]
        values = self.plan.stages[message.stage].sends(message.backward) if message.microbatch < self.filled else ()
        sizes = {value.key: evaluate(value.nbytes, self.costs.sizes) for value in values}
        self.tasks.append(simulator.Task((message, verb), None, 0, [self.ledger.now]))
        if bundle is None:
            return [{key: self.new(Use.ACTIVATIONS, size) for key, size in sizes.items()}]
        nbytes, link, posts = sum(sizes.values()), self.link, [(message, Verb.SEND), (message, Verb.RECEIVE)]
        self.sent += nbytes
        self.tasks.append(simulator.Task((message, "wire"), (sender, "to", receiver), nbytes / link.bandwidth, posts))
        self.tasks.append(simulator.Task((message, "arrived"), None, link.latency, [(message, "wire")]))
        self.label(f"send {message}", f"to {receiver}", "communication", (message, "wire"), (message, "arrived"))
        self.compute(f"start send {message}", link.message_seconds + nbytes * link.byte_seconds, "communication")
        return [{key: self.share(block) for key, block in bundle.items()}]

    def exchange(self, verb: Verb) -> None:
        """Walk the exchange of inputs or of outputs.

        They travel between all pipeline ranks, so each waits for the last.
        """
        plan, sizes = self.plan, self.costs.sizes
        assert plan.trace and plan.staging
        trace, others = plan.trace, plan.mesh.pipeline - 1
        if trace.whole_rows:
            sizes = {**sizes, trace.rows: sizes[trace.whole_rows]}
        inputs = {v.name: evaluate(v.nbytes, sizes) for v in trace.operands if v.role is Role.INPUT}

        def read_at(pp_rank: int) -> int:
            stages = [plan.stages[index] for index in plan.staging.stages_at(pp_rank)]  # type: ignore[union-attr]
            return sum(inputs[str(index)] for index in {index for stage in stages for index in stage.inputs})

        if verb is Verb.FEED:
            nbytes = sum(read_at(pp_rank) for pp_rank in range(others + 1) if pp_rank != self.rank)
            own = sum(size for name, size in inputs.items() if name.isdigit())
            self.outputs.append(self.new(Use.ACTIVATIONS, own + others * read_at(self.rank)))
        else:
            stages = [plan.stages[index] for index in plan.staging.stages_at(self.rank)]
            nbytes = others * sum(evaluate(v.nbytes, sizes) for stage in stages for v in stage.outputs + stage.writes)
        self.sent += nbytes
        seconds = self.link.latency + nbytes / self.link.bandwidth
        self.tasks.append(simulator.Task((verb, self.rank), None, seconds, [self.ledger.now]))
        self.ledger.now = self.task(ops.COMPUTE, 0, [(verb, pp_rank) for pp_rank in range(others + 1)])
