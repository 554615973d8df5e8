"""Interleaves the batches that the members of a tensor group have fed, so that one travels while another computes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from ...ir import Collective, Owned, Placements, Plan, Program, Region, Role, Value, ops, value_of
from ...ir.aten import results_of
from ...ir.cuts import Segment, Split
from ...ir.order import Order
from ...ir.pipeline import Stage
from ...ir.placement import Placement
from ...ir.plan import Progress
from ...ir.redistribution import OWNER, of_batch, symbol_of_batch
from ...ir.region import SUMS, IdleBody
from ...ir.rewrite import add_placeholder, add_results, chain, mark_interim, placeholders
from ...ir.values import Size, Storage
from ..registry import register_pass
from ..stages.bodies import list_regions

Step = Region | Collective
_OF_ALL_BATCHES = (Role.WEIGHT, *SUMS)


@register_pass("interleave_batches")
def interleave_batches(plan: Plan) -> None:
    """Make one program of the members' own batches. Each gives way to the next when it would wait for a transfer.

    Needs: regions, and in `plan.batches` those of each member's call. Without them, all calls are taken to be alike.
    Leaves: graphs that all members run in step. A region that only another member runs is idle, and the values of its
    batch are named `name@member`. Each weight has one gradient, to which the batches add in turn.
    """
    if not (plan.own_batches and plan.trace) or Progress.BATCHES in plan.progress:
        return
    plan.batches = plan.batches or (plan.copy(),) * plan.mesh.tensor
    batches = [_Batch(index, plan.member) for index in range(plan.mesh.tensor)]
    for pp_rank, program in enumerate(plan.programs):
        programs = [each.programs[pp_rank] for each in plan.batches]
        if plan.stages:
            program.bodies = {name: _body(batches, [each.bodies[name] for each in programs]) for name in program.bodies}
        else:
            _forward_and_backward(program, batches, programs)
        list_regions(program)
    if plan.stages:
        plan.stages = tuple(_stage(batches, stages) for stages in zip(*(each.stages for each in plan.batches)))
        plan.order = plan.order.with_bodies({k: body for each in plan.programs for k, body in each.bodies.items()})
    else:
        (program,) = plan.programs
        assert program.forward
        plan.order = replace(Order.of(program.forward, program.backward), spare=plan.order.spare)
    plan.progress |= Progress.BATCHES


class _Turn(NamedTuple):
    """What a batch does between two waits for the group's operands: until its owner waits for a sum, and after."""

    together: list[Step]
    after_sum: list[Step]

    def halves(self) -> tuple[list[Step], list[Step]]:
        """The first has no transfer. So members whose regions differ still start their transfers in one order."""
        regions = list(itertools.takewhile(lambda step: isinstance(step, Region), self.together))
        return self.together[: len(regions) // 2], self.together[len(regions) // 2 :]


class _Batch:
    """Renames the values and steps of one member's batch, for the plan of the member `own`."""

    def __init__(self, index: int, own: int) -> None:
        self.index, self.is_own, self.owner = index, index == own, Owned((index,))

    def size(self, size: Size) -> Size:
        if self.is_own or isinstance(size, int):
            return size
        return size.xreplace({symbol: symbol_of_batch(symbol, self.index) for symbol in size.free_symbols})

    def placement(self, placement: Placement) -> Placement:
        if isinstance(placement, Split):
            segments = tuple(
                Segment(self.size(outer), units, self.size(inner)) for outer, units, inner in placement.cut.segments
            )
            return Split(placement.dim, replace(placement.cut, segments=segments))
        return self.owner if placement == OWNER else placement

    def value(self, value: Value) -> Value:
        if value.role in _OF_ALL_BATCHES:
            return value
        if value.placements:
            value = replace(value, placements=Placements(tensor=self.placement(value.placements.tensor)))
        if self.is_own:
            return value
        role, name = value.role, value.name
        if role not in (Role.SIZE, Role.ACTIVATION):
            role, name = Role.ACTIVATION, f"{role}_{name}"
        storage = value.storage and Storage(of_batch(value.storage.name, self.index), self.size(value.storage.nbytes))
        shape = tuple(map(self.size, value.shape))
        return replace(value, role=role, name=of_batch(name, self.index), shape=shape, storage=storage)

    def lacks(self, value: Value) -> bool:
        """Whether only this batch's owner, which is another member, has a renamed value."""
        return not self.is_own and value.placements is not None and value.placements.tensor == self.owner

    def held(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(value for value in map(self.value, values) if not self.lacks(value))

    def transfer(self, collective: Collective) -> Collective:
        moved = collective.redistribution
        assert moved
        moved = replace(
            moved,
            source=self.placement(moved.source),
            target=self.placement(moved.target),
            shape=tuple(map(self.size, moved.shape)),
            tangents=moved.tangents and frozenset(of_batch(name, self.index) for name in moved.tangents),
            batch=self.index,
        )
        operands, results = (tuple(map(self.value, each)) for each in (collective.operands, collective.results))
        return replace(collective, operands=operands, results=results, redistribution=moved)

    def region(self, region: Region, arriving: Sequence[Value]) -> Region:
        """`arriving` are the results of transfers that it is first to read."""
        name = region.name if self.is_own else of_batch(region.name, self.index)
        if self.is_own or not region.for_owner:
            operands, results = (tuple(map(self.value, each)) for each in (region.operands, region.results))
            return replace(region, name=name, operands=operands, results=results, batch=self.index)
        # It stays in the graph, so that all members gather, reduce and wait at the same points.
        operands = tuple(self.value(v) for v in region.operands if v.role in _OF_ALL_BATCHES or v in arriving)
        results = tuple(value for value in region.results if value.role is Role.GRADIENT)
        return Region(name, operands, results, IdleBody.of(operands, results), layer=region.layer, batch=self.index)

    def turns(self, graph: fx.Graph | None) -> list[_Turn]:
        """A graph's steps, from each wait for the group's operands to the next."""
        turns, arriving = [_Turn([], [])], list[Value]()
        steps = turns[0].together
        for node in graph.nodes if graph else ():
            step: Any = node.args[0] if node.args else None
            if node.target is ops.wait:
                (result,) = ops.yielded_by(node)
                if result.placements == Placements(tensor=OWNER):
                    steps = turns[-1].after_sum
                elif not arriving and any(turns[-1]):
                    turns.append(_Turn([], []))
                    steps = turns[-1].together
                arriving.append(result)
            elif node.target is ops.start:
                steps.append(self.transfer(step))
            elif node.target is ops.run:
                steps.append(self.region(step, arriving))
                arriving = []
        return turns


def _staggered(batches: Sequence[Sequence[_Turn]]) -> Iterator[Step]:
    """Yield the batches' turns in rounds. What follows a sum comes halfway to the batch's next turn.

    So the sum travels to the owner beside the other batches' work, and so does what the owner sends back.
    """
    waiting: dict[int, tuple[int, list[Step]]] = {}  # by batch: after how many halves of turns they are due, and steps
    halves = 0
    for turns in itertools.zip_longest(*batches, fillvalue=_Turn([], [])):
        for index, turn in enumerate(turns):
            for half in turn.halves():
                yield from half
                halves += 1
                for due in [batch for batch, (time, _) in waiting.items() if time <= halves]:
                    yield from waiting.pop(due)[1]
            waiting[index] = halves + len(batches) - 1, turn.after_sum
    for _, steps in waiting.values():
        yield from steps


def _in_turns(batches: Sequence[_Batch], graphs: Sequence[fx.Graph | None]) -> Iterator[Step]:
    """Yield the batches' steps. One that adds to a pending sum takes it from the last that did."""
    sums: dict[str, Value] = {}
    for step in _staggered([batch.turns(graph) for batch, graph in zip(batches, graphs)]):
        if isinstance(step, Region):
            step = replace(
                step, operands=tuple(sums.get(v.name, v) if v.role is Role.PENDING else v for v in step.operands)
            )
            sums |= {value.name: value for value in step.results if value.role is Role.GRADIENT}
        yield step


def _leave_out(graph: fx.Graph, batches: Sequence[_Batch], roles: Sequence[Role] = ()) -> None:
    """Make a graph do without what only other members have, and without the operands that have these roles."""
    for node in placeholders(graph).values():
        value = value_of(node)
        if value.role in roles or any(batch.lacks(value) for batch in batches):
            with graph.inserting_before(min(node.users)):
                node.replace_all_uses_with(graph.call_function(ops.absent, (value,)))  # type: ignore[arg-type]
            graph.erase_node(node)


def _forward_and_backward(program: Program, batches: Sequence[_Batch], programs: Sequence[Program]) -> None:
    program.forward, made = chain(_in_turns(batches, [each.forward for each in programs]))
    _leave_out(program.forward, batches)
    if any(each.backward for each in programs):
        program.backward, _ = chain(_in_turns(batches, [each.backward for each in programs]))
        _leave_out(program.backward, batches, [Role.PENDING])
        add_results(program.forward, {key: made[key] for key in placeholders(program.backward, Role.ACTIVATION)})


def _body(batches: Sequence[_Batch], bodies: Sequence[fx.Graph]) -> fx.Graph:
    graph, made = chain(_in_turns(batches, bodies))
    _leave_out(graph, batches)
    for node in placeholders(graph, Role.WEIGHT).values():
        node.meta["kept"] = True  # the schedule hands it over
    for batch, body in zip(batches, bodies):
        returned = (value_of(node) for key, node in results_of(body).items() if key.role is Role.ACTIVATION)
        for value in batch.held(returned):
            add_results(graph, {value.key: made.get(value.key) or add_placeholder(graph, value)})
    mark_interim(graph)
    return graph


def _stage(batches: Sequence[_Batch], stages: Sequence[Stage]) -> Stage:
    def together(field: str) -> tuple[Value, ...]:
        return tuple(value for batch, stage in zip(batches, stages) for value in batch.held(getattr(stage, field)))

    ((own, stage),) = ((batch, stage) for batch, stage in zip(batches, stages) if batch.is_own)
    orders = {
        batch.value(value).key: each.orders[value.key]
        for batch, each in zip(batches, stages)
        for value in each.forward_sends + each.backward_sends
        if value.key in each.orders
    }
    return replace(
        stage,
        forward_sends=together("forward_sends"),
        backward_sends=together("backward_sends"),
        saved=together("saved"),
        deferred=together("deferred"),
        outputs=own.held(stage.outputs),
        gradients=tuple(sorted({name for each in stages for name in each.gradients})),
        orders=orders,
    )
