"""Inserts the collectives that lead from the placements that ranks hold to those that regions need."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from ...ir import Axis, Collective, Owned, Parameter, Placements, Plan, Program, Replicate, Role, Value, ops, value_of
from ...ir.arrange import arrange
from ...ir.aten import results_of, set_results
from ...ir.ops import Step
from ...ir.order import COMPLETED, Names
from ...ir.placement import AXES
from ...ir.plan import Progress
from ...ir.redistribute import steps_between
from ...ir.rewrite import (
    add_handle,
    add_placeholder,
    add_results,
    add_start,
    add_wait,
    apply_to,
    deliveries,
    mark_interim,
    new_graph,
    placeholders,
)
from ...ir.values import Key
from ..registry import register_pass


@register_pass("insert_collectives")
def insert_collectives(plan: Plan) -> None:
    """Gather each weight before it is read, reduce each gradient, and make buffers follow rank 0.

    Needs: regions, placements, the agreed order and the weights that are kept.
    Leaves: one collective for each use of a weight and for each gradient, in the agreed order, each waited for at once.
    """
    for pp_rank, program in enumerate(plan.programs):
        held = plan.at(pp_rank)
        _refresh_weights(held, program)
        _sync_buffers(plan, program)
        if program.forward and plan.trains and (plan.accumulates or not plan.reduces):
            program.backward = _passing_on(program.forward)
            mark_interim(program.forward)
        for name, graph in program.computing().items():
            _Inserter(held, program, name, graph).run()
    plan.progress |= Progress.COLLECTIVES


def _refresh_of(plan: Plan, parameter: Parameter) -> Collective:
    return replace(_moving(plan, parameter, parameter.updated(), parameter.resting()), in_place=True)


def _gather_of(plan: Plan, parameter: Parameter) -> Collective:
    return _moving(plan, parameter, parameter.resting(), parameter.whole)


def _moving(plan: Plan, parameter: Parameter, source: Value, target: Value) -> Collective:
    assert source.placements and target.placements
    steps = steps_between(plan.mesh, source.placements, target.placements)
    return Collective(steps, (source,), (target,), parameter.compute_dtype)


def _reduction_of(plan: Plan, parameter: Parameter, gradient: fx.Node) -> Collective:
    """The collective that averages a gradient over the batches, and sums it over the ranks that have terms of one."""
    mesh, value = plan.mesh, value_of(gradient)
    assert value.placements
    result = parameter.updated(Role.GRADIENT)
    stays_whole = parameter.state.shard == Replicate() or parameter.gradient != parameter.state
    in_place = stays_whole and value.dtype == parameter.dtype and not parameter.layout(mesh).dim
    # The search costs one set of regions on many meshes, so the data axes are the plan's and not the value's.
    unreduced = plan.unreduced_of(parameter).having(Axis.PIPELINE, value.placements.pipeline)
    steps = steps_between(mesh, unreduced, parameter.state)
    if parameter.state.of_experts:
        steps = tuple(replace(step, divisor=1) for step in steps)
    steps = _summing(steps, mesh.context)
    if steps and (batches := _batches_in(plan, parameter)) > 1:
        steps = replace(steps[0], divisor=(steps[0].divisor or 1) * batches), *steps[1:]
    return Collective(steps, (value,), (result,), parameter.reduce_dtype, in_place=in_place)


def _batches_in(plan: Plan, parameter: Parameter) -> int:
    """What a gradient is divided by, beside the sizes of the axes that average it. None averages an expert's."""
    mesh, in_group = plan.mesh, plan.mesh.tensor if plan.own_batches else 1
    return in_group * mesh.replica * mesh.shard // mesh.context if parameter.state.of_experts else in_group


def _summing(steps: Iterable[Step], terms: int) -> tuple[Step, ...]:
    """Steps that divide by less, since each batch's gradient has its terms on so many of their ranks."""
    found = []
    for step in steps:
        common = math.gcd(step.divisor or 1, terms)
        found.append(replace(step, divisor=(step.divisor or 1) // common) if common > 1 else step)
        terms //= common
    return tuple(found)


def _in_order(plan: Plan) -> list[Parameter]:
    """Every parameter: those that forward uses, in that order, then the rest."""
    names = dict.fromkeys([*(name for group in plan.order.forward for name in group), *plan.parameters])
    return [plan.parameters[name] for name in names]


def _refresh_weights(plan: Plan, program: Program) -> None:
    for parameter in _in_order(plan):
        if parameter.mirrored:
            graph = program.refresh = program.refresh or new_graph()
            collective = _refresh_of(plan, parameter)
            with graph.inserting_before(graph.output_node()):
                start = add_start(graph, collective, [add_placeholder(graph, collective.operands[0])])
            add_results(graph, {collective.handle.key: start})


def _sync_buffers(plan: Plan, program: Program) -> None:
    source = Placements(**{axis.value: Owned((0,)) for axis in AXES if plan.mesh.size(axis) > 1})
    steps = steps_between(plan.mesh, source, Placements())
    if not steps or not plan.buffers:
        return
    graph = program.sync_buffers = new_graph()
    for dtype in dict.fromkeys(value.dtype for value in plan.buffers.values()):
        values = [value for value in plan.buffers.values() if value.dtype == dtype]
        operands = tuple(replace(value, placements=source) for value in values)
        results = tuple(replace(value, placements=Placements()) for value in values)
        assert dtype is not None
        collective = Collective(steps, operands, results, dtype, in_place=True)
        start = add_start(graph, collective, [add_placeholder(graph, value) for value in operands])
        add_results(graph, {value_of(node).key: node for node in add_wait(graph, start)})


def _passing_on(schedule: fx.Graph) -> fx.Graph:
    """A backward graph that takes a schedule's gradients, and returns them.

    They are reduced there if they join pending ones, as only backward knows the loss's scale.
    """
    graph = new_graph()
    gradients = {key: value_of(node) for key, node in results_of(schedule).items() if key.role is Role.GRADIENT}
    add_results(graph, {key: add_placeholder(graph, value) for key, value in gradients.items()})
    return graph


class _Access(NamedTuple):
    """Weights to gather and gradients to reduce, before the node `before`. Only `pack`, if given, reads the weights."""

    before: fx.Node
    reads: Names = ()
    completes: Names = ()
    pack: fx.Node | None = None
    due: int | None = None


class _Inserter:
    """Inserts one graph's gathers and reductions. `plan` is the view of its pipeline rank."""

    def __init__(self, plan: Plan, program: Program, name: str, graph: fx.Graph) -> None:
        self.plan, self.program, self.name, self.graph = plan, program, name, graph
        self.weights = {key.name: node for key, node in placeholders(graph, Role.WEIGHT).items()}
        self.gradients = {key: node for key, node in results_of(graph).items() if key.role is Role.GRADIENT}
        self.parts: dict[str, fx.Node] = {}
        self.replaced: set[fx.Node] = set()

    def run(self) -> None:
        graph, parameters = self.graph, self.plan.parameters
        self.cast_whole_weights()
        if graph is self.program.forward:
            with graph.inserting_before(graph.output_node()):
                refreshes = [_refresh_of(self.plan, p) for p in _in_order(self.plan) if p.mirrored]
                self.parts = {each.names[0]: add_wait(graph, add_handle(graph, each))[0] for each in refreshes}
                self.provide({name: node for name, node in self.parts.items() if not parameters[name].sharded})
        is_schedule = self.program.bodies and graph is self.program.forward
        accesses = list(self.scheduled() if is_schedule else self.between_deliveries(self.agreed()))
        for before, reads, completes, pack, due in accesses:
            with graph.inserting_before(before):
                self.provide({n: self.gather(parameters[n], due) for n in reads if parameters[n].sharded}, pack)
                self.deliver(completes, due)
        others = {key: node for key, node in results_of(graph).items() if key.role is not Role.GRADIENT}
        set_results(graph, others | self.gradients)
        for node in self.replaced:
            graph.erase_node(node)
        arrange(graph)

    def agreed(self) -> Iterator[_Access]:
        """The accesses of the agreed order, which `arrange` will move between this rank's own regions."""
        plan, end, delivered = self.plan, self.graph.output_node(), set[str]()
        handed = frozenset() if self.graph is self.program.forward else plan.kept
        for reads, completes in plan.order.accesses(self.name):
            completes = tuple(name for name in completes if name not in delivered)
            delivered.update(completes)
            yield _Access(end, tuple(name for name in reads if name not in handed), completes)
        if self.graph is self.program.backward:
            rest = (name for name, p in reversed(plan.parameters.items()) if p.trainable and name not in delivered)
            yield _Access(end, completes=tuple(rest))

    def between_deliveries(self, accesses: Iterable[_Access]) -> Iterable[_Access]:
        """The same accesses, sorted by the number of deliveries that all ranks start before each."""
        if (reads := self.plan.order.due.get(self.name)) is None:
            return accesses
        completed, singles = self.plan.order.due.get(COMPLETED, {}), []
        last = max([*reads.values(), *completed.values(), len(deliveries(self.graph))])
        for before, read, completes, *_ in accesses:
            singles += [_Access(before, reads=(name,), due=reads.get(name, last)) for name in read]
            singles += [_Access(before, completes=(name,), due=completed.get(name, last)) for name in completes]
        return sorted(singles, key=operator.attrgetter("due"))

    def scheduled(self) -> Iterator[_Access]:
        """The accesses of a schedule, which is the same on all ranks that reduce or gather together."""
        for node in self.graph.nodes:
            signature: Any = node.args[0] if node.args else None
            if node.target is ops.pack:
                yield _Access(node, tuple(value.name for value in signature.operands), pack=node)
            elif node.target is ops.unpack and not self.program.backward:
                after = node.next
                while after.target is operator.getitem:
                    after = after.next
                yield _Access(after, completes=tuple(value.name for value in signature.results))

    def cast_whole_weights(self) -> None:
        """Cast each weight that is never gathered to its compute dtype, in the graph that first takes it."""
        for name, node in self.weights.items():
            parameter = self.plan.parameters[name]
            gathered = parameter.mirrored or parameter.sharded
            if parameter.dtype != parameter.compute_dtype and not gathered and not node.meta.get("kept"):
                node.meta["value"] = replace(value_of(node), dtype=parameter.dtype)
                apply_to(node, ops.Cast(parameter.compute_dtype))

    def gather(self, parameter: Parameter, due: int | None) -> fx.Node:
        collective = replace(_gather_of(self.plan, parameter), due=due)
        if parameter.name not in self.parts:
            self.parts[parameter.name] = add_placeholder(self.graph, collective.operands[0])
        return add_wait(self.graph, add_start(self.graph, collective, [self.parts[parameter.name]]))[0]

    def provide(self, wholes: Mapping[str, fx.Node], reader: fx.Node | None = None) -> None:
        """Make one reader, or all, read these nodes in place of the weights' placeholders."""
        new = {self.weights[name]: node for name, node in wholes.items() if name in self.weights}
        self.replaced.update(new)
        for node in [reader] if reader else {user for old in new for user in old.users}:
            node.args = fx.map_arg(node.args, lambda operand: new.get(operand, operand))

    def deliver(self, names: Iterable[str], due: int | None) -> None:
        """Replace these parameters' entries in `gradients` by their final gradients, reduced if the plan reduces."""
        plan, graph, results = self.plan, self.graph, self.gradients
        for name in names:
            parameter = plan.parameters[name]
            local: Any = parameter.value(Role.GRADIENT, parameter.compute_dtype, plan.unreduced_of(parameter))
            node = results.pop(local.key, None) or graph.call_function(ops.absent, (local,))
            if plan.accumulates:
                pending = add_placeholder(graph, replace(value_of(node), role=Role.PENDING, dtype=parameter.dtype))
                node = graph.call_function(ops.accumulate, (pending, node))
            if not plan.reduces:
                results[Key(Role.PENDING, name)] = node
                continue
            if (batches := _batches_in(plan, parameter)) > 1 and not _reduction_of(plan, parameter, node).steps:
                node = graph.call_function(ops.apply, (ops.Cast(parameter.dtype, batches), node))  # type: ignore[arg-type]
            collective = replace(_reduction_of(plan, parameter, node), due=due)
            if collective.steps or collective.direction:
                (results[local.key],) = add_wait(graph, add_start(graph, collective, [node]))
            elif value_of(node).dtype == parameter.dtype:
                results[local.key] = node
            else:
                results[local.key] = graph.call_function(ops.apply, (ops.Cast(parameter.dtype), node))  # type: ignore[arg-type]
