"""Follows one rank through a program's graphs as the executor would, and notes tasks and allocations."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from ..ir import Collective, Parameter, Plan, Region, Role, ops, value_of
from ..ir.aten import results_of
from ..ir.values import Key, Value, evaluate
from .collectives import local_elements, traffic
from .memory import Allocation, MemoryTracker, Optimizer, Use, fullest_member, resting, updated_bytes
from .regions import RegionCosts
from .reserve import Pool, Reserve, reserve_for
from .simulator import Task, Timeline
from .span import Span

#: Guards, the bridge to autograd and the optimizer's Python take about this many ops' time for each parameter.
_OPS_PER_PARAMETER = 12


@dataclass
class InFlight:
    """A collective that has started."""

    done: Hashable
    results: list[Allocation]
    scratch: int
    held: list[Allocation] = field(default_factory=list)
    tidied: Hashable | None = None  # when its scratch memory is let go, if that is before the wait


class _Label(NamedTuple):
    name: str
    track: str
    category: str
    first: Hashable
    last: Hashable


class Walk:
    """Follows one rank through its graphs, and notes its tasks and allocations.

    `rank` keys the tasks and resources, so that the walks of several ranks can share one simulation.
    A value is an `Allocation`, an `InFlight`, or None for an absent gradient. For another op, add to `handlers`.
    """

    def __init__(
        self, plan: Plan, costs: RegionCosts, optimizer: Optimizer, parameters: Iterable[Parameter], rank: int = 0
    ) -> None:
        self.plan, self.costs, self.hardware, self.optimizer = plan, costs, costs.hardware, optimizer
        self.parameters, self.rank = list(parameters), rank
        self.member = fullest_member(self.parameters)
        self.tasks = [Task((rank, 0), (rank, ops.COMPUTE), 0)]
        self.ledger = MemoryTracker(resting(plan, self.parameters, self.member, optimizer), (rank, 0))
        self.computation_seconds = 0.0
        self.sent, self.owners_sent = 0, Counter[int]()
        self._labels: list[_Label] = []
        self._untidied: list[InFlight] = []
        self._streams: dict[str, Hashable] = {}
        self._pools = defaultdict[str, Pool](Pool)
        self.handlers: dict[Any, Callable[..., Any]] = {
            ops.run: self.region,
            ops.start: self.start,
            ops.wait: self.wait,
            ops.free: lambda *values: list(map(self.ledger.release, values)),
            ops.absent: lambda value: None,
            ops.accumulate: self.accumulate,
            operator.getitem: operator.getitem,
        }

    @property
    def wire_bytes(self) -> int:
        """The bytes that the busiest rank of the shard axis sends."""
        extras = list(self.owners_sent.values())
        return self.sent + max(extras + [0] * (len(extras) < self.plan.mesh.shard))

    @property
    def reserve(self) -> Reserve:
        return reserve_for(self.plan, self.hardware, self.rank, self.ledger, self._pools.values())

    def graph(self, graph: fx.Graph, given: dict[Key, Any]) -> dict[Key, Any]:
        """Walk a graph, and return its results.

        It takes what the graph reads out of `given`. What is not there is memory that someone else counts.
        """
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                key = value_of(node).key
                values[node] = given.pop(key) if key in given else self.new(Use.ACTIVATIONS, 0)
            elif node.target is ops.apply:
                values[node] = self.apply(value_of(node), value_of(node.args[1]), values[node.args[1]])
            elif node.op == "call_function":
                values[node] = self.handlers[node.target](*(values[a] if type(a) is fx.Node else a for a in node.args))
        return {key: values[node] for key, node in results_of(graph).items()}

    def new(self, use: int, nbytes: int) -> Allocation:
        return self.ledger.hold(Allocation(use, nbytes))

    def task(self, resource: Hashable | None, seconds: float, needs: Sequence[Hashable] = ()) -> Hashable:
        key = self.rank, len(self.tasks)
        self.tasks.append(Task(key, resource and (self.rank, resource), seconds, needs))
        return key

    def compute(self, name: str, seconds: float, category: str = "computation") -> None:
        self.ledger.now = key = self.task(ops.COMPUTE, seconds)
        self.label(name, ops.COMPUTE, category, key, key)
        self.computation_seconds += seconds if category == "computation" else 0

    def label(self, name: str, track: str, category: str, first: Hashable, last: Hashable) -> None:
        self._labels.append(_Label(name, track, category, first, last))

    def region(self, region: Region, *operands: Any) -> list[Allocation | None]:
        cost = self.costs.of(region, [position for position in region.tangents if operands[position] is None])
        peak = ((Use.GRADIENTS, cost.peak_gradients), (Use.ACTIVATIONS, cost.peak_activations))
        for use, nbytes in peak:
            self.ledger.change(use, nbytes)
        self.compute(region.name, cost.seconds)
        # A stream's thread takes turns with computation, so it needs about a region to finish even a quick transfer.
        for flight in self._untidied:
            flight.tidied = self.task(None, 0, [flight.done, self.ledger.now])
        self._untidied.clear()
        for use, nbytes in peak:
            self.ledger.change(use, -nbytes)
        made: dict[object, Allocation] = {}
        results: list[Allocation | None] = []
        for value, footprint in zip(region.results, cost.results):
            if footprint is None:
                block = None
            elif footprint.operand is not None:
                block = operands[footprint.operand]
            else:
                use = Use.GRADIENTS if value.role is Role.GRADIENT else Use.ACTIVATIONS
                block = made.setdefault(footprint.block, Allocation(use, footprint.nbytes))
            results.append(block and self.ledger.hold(block))
        return results

    def local_bytes(self, value: Value) -> int:
        if value.placements is None or value.dtype is None:
            return evaluate(value.nbytes, self.costs.sizes)
        return local_elements(value, self.plan.mesh, self.member) * value.dtype.itemsize

    def apply(self, result: Value, source: Value, operand: Allocation | None) -> Allocation | None:
        if operand is None:
            return None
        block = self.new(Use.GRADIENTS if result.role is Role.GRADIENT else Use.BUFFERS, self.local_bytes(result))
        moved = block.nbytes + self.local_bytes(source)
        self.compute(f"apply to {result.name}", self.hardware.op_seconds + moved / self.hardware.memory_bandwidth)
        return block

    def accumulate(self, total: Allocation | None, term: Allocation | None) -> Allocation | None:
        if total and term:
            self.compute("accumulate", self.hardware.op_seconds + 3 * term.nbytes / self.hardware.update_bandwidth)
        result = total or term
        return result and self.ledger.hold(result)

    def start(self, collective: Collective, *operands: Allocation | None) -> InFlight:
        cost = traffic(collective, self.plan.mesh, self.hardware, self.member)
        self.sent += cost.sent
        self.owners_sent.update(cost.owners_sent)
        use = Use.GRADIENTS if collective.reduces else Use.BUFFERS
        held = [
            self.ledger.hold(operand or Allocation(use, int(value.nbytes)))
            for operand, value in zip(operands, collective.operands)
        ]
        results = [
            self.ledger.hold(operand) if collective.in_place else self.new(use, self.local_bytes(value))
            for operand, value in zip(held, collective.results)
        ]

        # A CPU posts a collective's messages at once. A stream starts it when the one before is done.
        on_host = self.hardware.device == "cpu"
        previous = self._streams.get(collective.stream)
        needs = [self.ledger.now] if on_host or previous is None else [self.ledger.now, previous]
        first = done = self.task(None, 0, needs)
        for index, leg in enumerate(cost.legs):
            sending = self.task(leg.link, leg.seconds, [done])
            first, done = first if index else sending, self.task(None, leg.latency, [sending])
        self._streams[collective.stream] = done
        more = f" and {len(operands) - 1} more" if len(operands) > 1 else ""
        name = f"{collective!r} of {collective.names[0]}{more}"
        track = "communication" if collective.stream == ops.COMPUTE else collective.stream
        self.label(name, track, "communication", first, done)

        # A stream's scratch memory serves one collective after another.
        scratch = cost.scratch if on_host else 0
        pooled = not on_host and collective.stream != ops.COMPUTE
        if pooled:
            self._pools[collective.stream].serve([*cost.casts, cost.scratch - sum(cost.casts)])
        change = self.ledger.note if pooled else self.ledger.change
        change(Use.BUFFERS, cost.scratch)
        self.compute(f"start {name}", cost.host_seconds, "communication")
        change(Use.BUFFERS, scratch - cost.scratch)
        if collective.stream == ops.COMPUTE:  # it blocks, however much later its handle is waited for
            self.ledger.now = self.task(ops.COMPUTE, 0, [done])
        self._untidied.append(InFlight(done, results, scratch, held))
        return self._untidied[-1]

    def settled(self, handle: fx.Node) -> InFlight:
        """A finished handle, for a refresh that has nothing to do since no optimizer has stepped."""
        return InFlight(self.ledger.now, [self.new(Use.BUFFERS, 0) for _ in ops.collective_of(handle).results], 0)

    def wait(self, flight: InFlight) -> list[Allocation]:
        self.ledger.now = self.task(ops.COMPUTE, 0, [flight.done])
        self.ledger.change(Use.BUFFERS, -flight.scratch, sooner=flight.tidied)
        for block in flight.held:
            self.ledger.release(block)
        return flight.results

    def update(self) -> None:
        """Walk the optimizer's step, and the host's work for each parameter."""
        hardware = self.hardware
        parts = [updated_bytes(p, self.plan, self.member) for p in self.parameters if p.trainable]
        nbytes = sum(parts)
        # Unless it is fused, AdamW makes temporaries: three for a parameter in a loop, or one for all in list kernels.
        self.ledger.allow(3 * max(parts, default=0) if hardware.device == "cpu" else nbytes)
        scratch = self.new(Use.OPTIMIZER, nbytes * self.optimizer.scratch)
        host = len(self.parameters) * _OPS_PER_PARAMETER * hardware.op_seconds
        self.compute("optimizer", host + nbytes * self.optimizer.moved / hardware.update_bandwidth)
        self.ledger.release(scratch)

    def spans(self, timeline: Timeline) -> list[Span]:
        """The labelled tasks as spans.

        A track shows one thing at a time, so a span begins no sooner than the one before it ends.
        """
        spans, free_at = [], dict[str, float]()
        for name, track, category, first, last in self._labels:
            start = max(timeline.start[first], free_at.get(track, 0))
            free_at[track] = max(start, timeline.end[last])
            spans.append(Span(name, start, free_at[track] - start, self.rank, track, category))
        return spans
