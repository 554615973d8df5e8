"""Adds the tasks and the memory of each `start` and `wait` to a rank's track."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..ir import Axis, Collective, Kind, Owned, Plan, Role, Value, ops
from ..ir.bundles import Bundle, BundleKind
from ..ir.ops import Purpose
from ..ir.redistribution import Redistribution, of_batch
from ..ir.values import Key, evaluate
from .collectives import link_along, local_elements, redistribution_traffic, traffic
from .memory import Allocation, Use
from .regions import RegionCosts
from .reserve import Pool
from .simulator import Task
from .track import Track

Blocks = dict[Key, Allocation | None]  # what stands for a bundle


@dataclass
class InFlight:
    """A collective that has started."""

    done: Sequence[Hashable]
    results: list[Any]
    scratch: int = 0
    held: list[Allocation | None] = field(default_factory=list)
    tidied: Hashable | None = None  # when its scratch memory is let go, if that is before the wait


def usual_tangents(plan: Plan) -> set[str]:
    """The names of the outputs that each member's loss is taken to use: the scalars, or else the first."""
    tangents = [value for value in plan.trace.operands if value.role is Role.TANGENT] if plan.trace else []
    names = [value.name for value in tangents if not value.shape] or sorted((v.name for v in tangents), key=int)[:1]
    return {*names, *(of_batch(name, member) for name in names for member in range(plan.mesh.tensor))}


class Transfers:
    """Walks one rank's collectives. `member` is its index on the shard axis.

    Unless it `reduces`, gradients stay where they are, as under `no_sync`.
    """

    def __init__(self, plan: Plan, costs: RegionCosts, track: Track, member: int, reduces: bool) -> None:
        self.number, self._reduces = costs.number, reduces
        self.plan, self.sizes, self.hardware, self.track, self.member = plan, costs.sizes, costs.hardware, track, member
        self.pools = defaultdict[str, Pool](Pool)
        rows = self.sizes[plan.trace.whole_rows] if plan.trace and plan.trace.whole_rows else 1
        self.filled = rows * plan.mesh.pipeline  # later microbatches are empty
        self._link = link_along(plan.mesh, Axis.PIPELINE, self.hardware)
        self.sent, self._owners_sent = 0, Counter[int]()
        #: The time that weights and their gradients spend on the links.
        self.weight_seconds = 0.0
        self._untidied: list[InFlight] = []
        self._streams: dict[str, Hashable] = {}
        self.tangents = usual_tangents(plan)

    @property
    def wire_bytes(self) -> int:
        """The bytes that the busiest rank of the shard axis sends."""
        extras = list(self._owners_sent.values())
        return self.sent + max(extras + [0] * (len(extras) < self.plan.mesh.shard))

    def local_bytes(self, value: Value) -> int:
        if value.placements is None or value.dtype is None:
            return self.number(value.nbytes)
        return local_elements(value, self.plan.mesh, self.member) * value.dtype.itemsize

    def start(self, collective: Collective, *operands: Any) -> InFlight:
        bundle = collective.operands[0]
        if collective.redistribution:
            flight = self._redistribution(collective, collective.redistribution, operands[0])
        elif collective.stashes:
            flight = self._activations(collective, operands)
        elif collective.purpose is Purpose.GRADIENT and not self._reduces:
            return InFlight([self.track.ledger.now], [None] * len(collective.results))
        elif not isinstance(bundle, Bundle):
            flight = self._tensors(collective, operands)
        elif (kind := collective.steps[0].kind) is Kind.ALL_TO_ALL:
            flight = self._all_to_all(bundle, operands[0])
        else:
            flight = self._message(kind, bundle, operands[0])
        if collective.stream == ops.COMPUTE:  # it blocks, however much later its handle is waited for
            self.track.follow(flight.done)
        return flight

    def wait(self, flight: InFlight) -> list[Any]:
        self.track.follow(flight.done)
        self.track.ledger.change(Use.BUFFERS, -flight.scratch, sooner=flight.tidied)
        for block in flight.held:
            self.track.ledger.release(block)
        return flight.results

    def tidy(self) -> None:
        """Note that a region has run.

        A stream's thread takes turns with computation, so it needs about a region to finish even a quick transfer.
        """
        for flight in self._untidied:
            flight.tidied = self.track.task(None, 0, [*flight.done, self.track.ledger.now])
        self._untidied.clear()

    def _copy(self, collective: Collective, nbytes: int, after: Hashable) -> Hashable:
        """Walk a copy between the device and the host. Each direction has a link of its own."""
        direction: Any = collective.direction
        done = self.track.task(direction, nbytes / self.hardware.host_link_bandwidth, [after, self.track.ledger.now])
        self.track.label(f"{direction} of {collective.names[0]}", direction, "communication", done, done)
        return done

    def _activations(self, collective: Collective, operands: Sequence[Allocation | None]) -> InFlight:
        track, use = self.track, Use.HOST if collective.direction == ops.TO_HOST else Use.ACTIVATIONS
        storages = [value.storage if operand else None for value, operand in zip(collective.operands, operands)]
        blocks = {each: Allocation(use, self.number(each.nbytes)) for each in storages if each}
        results = [track.share(blocks[storage]) if storage else None for storage in storages]
        done = self._copy(collective, sum(block.nbytes for block in blocks.values()), track.ledger.now)
        return InFlight([done], results, held=list(map(track.share, operands)))

    def _tensors(self, collective: Collective, operands: Sequence[Allocation | None]) -> InFlight:
        track, ledger = self.track, self.track.ledger
        cost = traffic(collective, self.plan.mesh, self.hardware, self.member)
        self.sent += cost.sent
        self.weight_seconds += sum(leg.seconds + leg.latency for leg in cost.legs)
        self._owners_sent.update(cost.owners_sent)
        use = Use.GRADIENTS if collective.reduces else Use.BUFFERS
        held = [
            track.share(operand or Allocation(use, int(value.nbytes)))
            for operand, value in zip(operands, collective.operands)
        ]
        results = [
            track.share(operand) if collective.in_place else track.new(use, self.local_bytes(value))
            for operand, value in zip(held, collective.results)
        ]

        if collective.direction == ops.TO_HOST:
            held += results
            results = [track.new(Use.HOST, self.local_bytes(value)) for value in collective.results]

        # A CPU posts a collective's messages at once. A stream starts it when the one before is done.
        on_host = self.hardware.device == "cpu"
        previous = self._streams.get(collective.stream)
        needs = [ledger.now] if on_host or previous is None else [ledger.now, previous]
        if collective.direction == ops.TO_DEVICE:
            needs.append(self._copy(collective, sum(map(self.local_bytes, collective.operands)), ledger.now))
        first = done = track.task(None, 0, needs)
        for index, leg in enumerate(cost.legs):
            sending = track.task(leg.link, leg.seconds, [done])
            first, done = first if index else sending, track.task(None, leg.latency, [sending])
        self._streams[collective.stream] = done
        more = f" and {len(operands) - 1} more" if len(operands) > 1 else ""
        name = f"{collective!r} of {collective.names[0]}{more}"
        row = "communication" if collective.stream == ops.COMPUTE else collective.stream
        if collective.steps:
            track.label(name, row, "communication", first, done)
        if collective.direction == ops.TO_HOST:
            done = self._copy(collective, sum(map(self.local_bytes, collective.results)), done)

        # A stream's scratch memory serves one collective after another.
        scratch = cost.scratch if on_host else 0
        pooled = not on_host and collective.stream != ops.COMPUTE
        if pooled:
            self.pools[collective.stream].serve([*cost.casts, cost.scratch - sum(cost.casts)])
        for part, whole in zip(collective.operands, collective.results) if collective.direction else ():
            if collective.direction == ops.TO_DEVICE and part.dtype != whole.dtype:  # converted on the device
                self.pools[ops.TO_DEVICE].serve([self.local_bytes(part)])
        change = ledger.note if pooled else ledger.change
        change(Use.BUFFERS, cost.scratch)
        track.compute(f"start {name}", cost.host_seconds, "communication")
        change(Use.BUFFERS, scratch - cost.scratch)
        self._untidied.append(InFlight([done], results, scratch, held))
        return self._untidied[-1]

    def _redistribution(self, collective: Collective, moved: Redistribution, operand: Allocation | None) -> InFlight:
        track, member = self.track, self.plan.member if moved.axis is Axis.TENSOR else 0
        if moved.tangents is not None and moved.tangents.isdisjoint(self.tangents):
            return InFlight([track.ledger.now], [None])
        nbytes = self.number(math.prod(moved.shape)) * collective.dtype.itemsize
        cost = redistribution_traffic(collective.steps[0], moved, nbytes, self.plan.mesh, self.hardware, member)
        self.sent += cost.sent
        only_sends = moved.source == Owned((member,)) or (
            isinstance(moved.target, Owned) and member not in moved.target.indices
        )
        if only_sends:
            result = track.share(operand) if moved.source == Owned((member,)) else None
        else:
            result = track.new(Use.ACTIVATIONS, self.number(collective.results[0].nbytes))
        first = done = track.task(None, 0, [track.ledger.now])
        for index, leg in enumerate(cost.legs):
            sending = track.task((leg.link, only_sends) if moved.batch is not None else leg.link, leg.seconds, [done])
            first, done = first if index else sending, track.task(None, leg.latency, [sending])
        name = f"{collective!r} of {collective.names[0]}"
        track.label(
            name,
            "communication" if collective.stream == ops.COMPUTE else collective.stream,
            "communication",
            first,
            done,
        )
        track.ledger.change(Use.BUFFERS, cost.scratch)
        track.compute(f"start {name}", cost.host_seconds, "communication")
        blocks = collective.stream == ops.COMPUTE or not only_sends
        return InFlight([done if blocks else track.ledger.now], [result], cost.scratch, [track.share(operand)])

    def _message(self, kind: Kind, bundle: Bundle, sent: Blocks | None) -> InFlight:
        """Walk a send or a receive. The message leaves once both have been posted."""
        assert self.plan.staging
        track, link, name = self.track, self._link, bundle.name
        sender, receiver = (self.plan.staging.placement[stage] for stage in (bundle.stage, bundle.reader))
        values = self.plan.stages[bundle.stage].values_in(bundle) if bundle.microbatch < self.filled else ()
        sizes = {value.key: self.number(value.nbytes) for value in values}
        wire, arrived = (name, "wire"), (name, "arrived")
        track.tasks.append(Task((name, kind), None, 0, [track.ledger.now]))
        if sent is None:
            return InFlight([arrived], [{key: track.new(Use.ACTIVATIONS, size) for key, size in sizes.items()}])
        nbytes, posts = sum(sizes.values()), [(name, Kind.SEND), (name, Kind.RECEIVE)]
        self.sent += nbytes
        track.tasks.append(Task(wire, (sender, "to", receiver), nbytes / link.bandwidth, posts))
        track.tasks.append(Task(arrived, None, link.latency, [wire]))
        track.label(f"send {name}", f"to {receiver}", "communication", wire, arrived)
        track.compute(f"start send {name}", link.message_seconds + nbytes * link.byte_seconds, "communication")
        return InFlight([arrived], [{}])

    def _all_to_all(self, bundle: Bundle, sent: Blocks) -> InFlight:
        """Walk the exchange of inputs or of outputs. Every pipeline rank waits for the last."""
        plan, sizes, track = self.plan, self.sizes, self.track
        assert plan.trace and plan.staging
        trace, staging, pp_ranks = plan.trace, plan.staging, range(plan.mesh.pipeline)
        others = len(pp_ranks) - 1
        if trace.whole_rows:
            sizes = {**sizes, trace.rows: sizes[trace.whole_rows]}
        stages = [[plan.stages[index] for index in staging.stages_at(pp_rank)] for pp_rank in pp_ranks]
        if bundle.kind is BundleKind.INPUTS:
            inputs = {v.name: evaluate(v.nbytes, sizes) for v in trace.operands if v.role is Role.INPUT}
            read = [sum(inputs[str(index)] for index in {i for stage in own for i in stage.inputs}) for own in stages]
            nbytes = sum(read) - read[track.rank]
            # The script holds its own batch through the step.
            track.new(Use.ACTIVATIONS, sum(size for name, size in inputs.items() if name.isdigit()))
            result: Blocks = {bundle.key: track.new(Use.ACTIVATIONS, others * read[track.rank])}
        else:
            returned = [value for stage in stages[track.rank] for value in stage.outputs + stage.writes]
            nbytes = others * sum(evaluate(value.nbytes, sizes) for value in returned)
            result = {key: track.share(block) for key, block in sent.items()}
        self.sent += nbytes
        seconds = self._link.latency + nbytes / self._link.bandwidth
        track.tasks.append(Task((bundle.name, track.rank), None, seconds, [track.ledger.now]))
        return InFlight([(bundle.name, pp_rank) for pp_rank in pp_ranks], [result])
