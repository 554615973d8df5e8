"""Runs the graphs of a program, node by node. It decides nothing."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from ..capture import Frame
from ..ir import Region, Role, collective_of, ops, value_of
from ..ir.aten import results_of
from ..ir.bundles import BodyCall, Bundle, BundleKind, BundleSignature
from ..ir.pipeline import body_name
from ..ir.redistribution import Delivery
from ..ir.region import IdleBody, StartBody
from ..ir.rewrite import placeholders
from ..ir.values import Key
from .collectives import Bucket, Transfer, only
from .comm_context import CommContext
from .cursor import Cursor, Stop
from .deliveries import Courier
from .pipeline.batches import Batches, Parts, Tensors
from .pipeline.messages import Messenger
from .recorder import Activity, Recorder
from .redistributions import Redistributor
from .regions import Observers, Regions
from .rendezvous import Rendezvous
from .stash import stash, unstash
from .weights import Weights


@dataclass
class Run:
    """One execution of a graph."""

    #: What the graph takes, weights aside. It takes them out, so that its frees are the last references.
    given: dict[Key, Any]
    frame: Frame | None = None
    batches: Batches | None = None  # for a graph that calls bodies
    before_communicating: Callable[[], object] | None = None
    #: The gradients that this rank had no term for.
    unused: set[str] = field(default_factory=set)
    #: The gradients that no rank reduces. It may be set until the first collective starts.
    unreduced: Collection[str] = ()
    #: Receives this rank's terms of those. With None they are dropped.
    own: dict[str, Any] | None = field(default_factory=dict)
    observers: Observers | None = None
    rendezvous: Rendezvous | None = None  # if any rank gathers for a module layer by layer
    #: In a tensor group: the tangents that its members have been given, unless they have all; the members whose
    #: batches have no rows for this run; and the transfers that nothing waits for until the graph ends.
    tangents: Collection[str] | None = None
    empty: Collection[int | None] = ()
    fed: int = -1  # as bits, the layers of experts whose backward any rank has a tangent for
    sends: list[Transfer] = field(default_factory=list)
    slots: list[Any] = field(default_factory=list)


Instruction = Callable[[Run], None]


@dataclass(frozen=True)
class _Code:
    instructions: list[Instruction]
    named: list[Instruction]  # the same, for when a trace or the profiler is on
    collectives: list[Instruction]  # those that a rank must run even if it has nothing to compute
    results: Mapping[Key, int]
    size: int
    #: For a `Cursor`, the positions of the regions and of the collectives' starts.
    stops: Mapping[int, Stop]
    starts: Collection[int]
    by_layer: bool  # an opaque module moves the cursor on


class Executor:
    """Turns each graph into a list of instructions at its first run, and runs those."""

    def __init__(self, comm_context: CommContext, weights: Weights, regions: Regions) -> None:
        self._comm_context, self._weights, self.regions = comm_context, weights, regions
        self._code: WeakKeyDictionary[fx.Graph, _Code] = WeakKeyDictionary()

    def _code_of(self, graph: fx.Graph) -> _Code:
        if graph not in self._code:
            slots = {node: index for index, node in enumerate(graph.nodes)}
            nodes = [node for node in graph.nodes if node.op != "output" and node.target is not operator.getitem]
            results = {key: slots[node] for key, node in results_of(graph).items()}
            plain = [self._instruction(node, slots) for node in nodes]
            named = [_named(instruction, node, self._comm_context.recorder) for instruction, node in zip(plain, nodes)]
            collectives = [instruction for instruction, node in zip(plain, nodes) if _serves_collectives(node)]
            stops = {
                position: Stop(node.args[0], [slots[source] for source in ops.operands_of(node)])
                for position, node in enumerate(nodes)
                if node.target is ops.run
            }
            starts = {
                position
                for position, node in enumerate(nodes)
                if node.target is ops.start and not _moves_activations(node)
            }
            by_layer = any(isinstance(stop.region.body, StartBody) for stop in stops.values())
            self._code[graph] = _Code(plain, named, collectives, results, len(slots), stops, starts, by_layer)
        return self._code[graph]

    def run(self, graph: fx.Graph, run: Run) -> dict[Key, Any]:
        code = self._code_of(graph)
        run.slots = [None] * code.size
        # Autocast and gradients are part of the graph.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._comm_context.device.type, enabled=False),
        ):
            instructions = code.named if self._comm_context.recorder.observed else code.instructions
            if code.by_layer or run.rendezvous:
                self._run_with_cursor(code, instructions, run)
            else:
                for instruction in instructions:
                    instruction(run)
            while run.sends:
                run.sends.pop().wait()
        slots_, run.slots = run.slots, []
        return {key: slots_[slot] for key, slot in code.results.items()}

    def _run_with_cursor(self, code: _Code, instructions: list[Instruction], run: Run) -> None:
        assert run.frame
        bound = [functools.partial(instruction, run) for instruction in instructions]
        cursor = Cursor(bound, code.stops, code.starts, run.slots, self._comm_context.device, run.rendezvous)
        run.frame.cursor = cursor
        try:
            cursor.finish()
        finally:
            run.frame.cursor, run.frame.by_layer = None, False

    def _instruction(self, node: fx.Node, slots: Mapping[Any, int]) -> Instruction:
        """A function that does what the node says. It refers to no node, or the graph would never be collected."""
        own, weights, regions = slots[node], self._weights, self.regions
        subject: Any = node.args[0] if node.args else None
        sources = [slots[source] for source in ops.operands_of(node) if isinstance(source, fx.Node)]
        takers = [(slots[user], user.args[1]) for user in node.users if user.target is operator.getitem]

        def unpack(run: Run, results: Any) -> None:
            for slot, position in takers:
                run.slots[slot] = results[position]

        def store(compute: Callable[[Run], Any]) -> Instruction:
            return lambda run: run.slots.__setitem__(own, compute(run))

        if node.op == "placeholder":
            value = value_of(node)
            if value.role is Role.HANDLE:
                names = collective_of(node).names
                return store(lambda _: weights.refreshed(names))
            if value.role is Role.WEIGHT and ops.is_lasting(node):
                return store(lambda _: weights.tensor(value))
            return store(lambda run: run.given.pop(value.key))
        if node.target is ops.run:
            return lambda run: unpack(run, _run_region(regions, subject, run, [run.slots[slot] for slot in sources]))
        if node.target in ops.ORDERED:
            on_bundles = functools.partial(self._call if node.target is ops.call else _ON_BUNDLES[node.target], subject)
            return lambda run: unpack(run, on_bundles(run, *(run.slots[slot] for slot in sources)))
        if node.target is ops.start and isinstance(bundle := subject.operands[0], Bundle):
            messenger: Any = Messenger(subject, bundle, self._comm_context)
            return store(lambda run: messenger.start(run.batches, run.slots[sources[0]]))
        if node.target is ops.start and isinstance(subject.redistribution, Delivery):
            courier = Courier(subject, self._comm_context)
            return store(lambda run: courier.start(run.fed, *(run.slots[slot] for slot in sources)))
        if node.target is ops.start and subject.redistribution:
            redistributor = Redistributor(subject, self._comm_context)
            return store(lambda run: _redistribute(redistributor, run, run.slots[sources[0]]))
        if node.target is ops.start and subject.stashes:
            copy = functools.partial(stash if subject.direction == ops.TO_HOST else unstash, self._comm_context)
            return store(lambda run: copy(subject.stream, [run.slots[slot] for slot in sources]))
        if node.target is ops.start:
            return store(self._start(Bucket(subject, self._comm_context), sources))
        if node.target is ops.apply:
            function = functools.partial(_on_host, self._comm_context, subject) if value_of(node).on_host else subject
            return store(lambda run: None if (x := run.slots[sources[0]]) is None else function(x))
        if node.target is ops.accumulate:
            dtype = value_of(node).dtype
            return store(lambda run: _accumulate(run.slots[sources[0]], run.slots[sources[1]], dtype))
        subject = None

        def release(run: Run) -> None:
            for slot in sources:
                run.slots[slot] = None

        def wait(run: Run) -> None:
            unpack(run, run.slots[sources[0]].wait())
            release(run)

        return wait if node.target is ops.wait else release

    def _call(self, call: BodyCall, run: Run, *bundles: Tensors) -> list[Tensors]:
        """Run a body, from the plan for its microbatch's own trace."""
        assert run.batches
        plan, frame, _, empty = run.batches.microbatches[call.microbatch]
        body = plan.programs[run.batches.pp_rank].bodies[body_name(call.stage, call.phase)]
        if frame is None and plan.mesh.expert == 1:  # other pipelines may have rows for it, and gather weights for it
            code = self._code_of(body)
            idle = Run({}, slots=[None] * code.size)
            for instruction in code.collectives:
                instruction(idle)
            return [{} for _ in call.results]
        stage, given, sums = plan.stages[call.stage], Tensors(), Tensors()
        for bundle, tensors in zip(call.operands, bundles):
            if bundle.kind is BundleKind.SUMS:
                keys, sums = [Key(Role.PENDING, name) for name in stage.gradients], tensors
                given |= {key: sums.get(key) for key in keys}
            else:
                given |= tensors
            if bundle.is_consumed:
                tensors.clear()
        if frame is None:  # they send tokens too, so this rank's experts run
            given, empty = {key: given.get(key) for key in placeholders(body)}, frozenset([None, *empty])
        results = self.run(body, Run(given, frame, empty=empty))
        sums |= {Key(Role.PENDING, key.name): total for key, total in results.items() if key.role is Role.GRADIENT}
        found = ChainMap(results, bundles[0])  # a buffer that the body has written is among its microbatch's operands
        take = found.get if frame is None else found.__getitem__
        return [{value.key: take(value.key) for value in stage.values_in(bundle)} for bundle in call.results]

    def _start(self, bucket: Bucket, sources: list[int]) -> Callable[[Run], Transfer]:
        collective, weights, comm_context = bucket.collective, self._weights, self._comm_context

        def start(run: Run) -> Transfer:
            if run.before_communicating:
                run.before_communicating()
                run.before_communicating = None
            operands = [run.slots[slot] for slot in sources]
            if collective.reduces:
                run.unused.update(name for name, operand in zip(collective.names, operands) if operand is None)
                return reduce_others(run, operands) if run.unreduced else bucket.reduce(operands)
            if not collective.in_place:
                return bucket.gather(operands, None)
            if collective.operands[0].role is Role.STATE:
                return bucket.gather([t if is_source else t.new_empty(0) for t in operands], operands)
            return weights.refresh(bucket, operands)

        def reduce_others(run: Run, operands: list[Any]) -> Transfer:
            places = [place for place, name in enumerate(collective.names) if name not in run.unreduced]
            for name, operand in zip(collective.names, operands):
                if name in run.unreduced and operand is not None and run.own is not None:
                    run.own[name] = operand
            transfer = Transfer([])
            if places:
                smaller = Bucket(only(collective, [collective.names[place] for place in places]), comm_context)
                transfer = smaller.reduce([operands[place] for place in places])
            reduced = dict(zip(places, transfer.results))
            transfer.results = [reduced.get(place) for place in range(len(operands))]
            return transfer

        is_source = comm_context.rank == 0
        return start


def _run_region(regions: Regions, region: Region, run: Run, operands: list[Any]) -> Sequence[Any]:
    if region.batch in run.empty and not region.routed:
        return IdleBody.of(region.operands, region.results)(run.frame, *operands)
    return regions.run(region, operands, run.frame, run.observers)


def _redistribute(redistributor: Redistributor, run: Run, operand: Any) -> Transfer:
    moved = redistributor.moved
    is_unfed = moved.tangents is not None and run.tangents is not None and moved.tangents.isdisjoint(run.tangents)
    if is_unfed or moved.batch in run.empty:
        return Transfer([None])
    assert run.frame
    return redistributor.start(operand, run.frame.sizes, run.sends)


def _pack(signature: BundleSignature, run: Run, *tensors: Any) -> list[Tensors]:
    return [{value.key: tensor for value, tensor in zip(signature.operands, tensors)}]


def _unpack(signature: BundleSignature, run: Run, sums: Tensors) -> list[Any]:
    totals = {value.name: sums.pop(Key(Role.PENDING, value.name), None) for value in signature.results}
    run.unused.update(name for name, total in totals.items() if total is None)
    return [None if total is None else total.contiguous() for total in totals.values()]


def _split(signature: BundleSignature, run: Run, inputs: Parts) -> list[Tensors]:
    assert run.batches
    return run.batches.split(inputs)


def _join(signature: Any, run: Run, *outputs: Tensors) -> list[Parts]:
    assert run.batches
    return [run.batches.join(signature.operands, outputs)]


_ON_BUNDLES: dict[Any, Callable[..., Any]] = {ops.pack: _pack, ops.unpack: _unpack, ops.split: _split, ops.join: _join}


def _on_host(comm_context: CommContext, function: Callable[[Any], Any], tensor: Any) -> Any:
    comm_context.finish_copies()
    return function(tensor)


def _moves_activations(node: fx.Node) -> bool:
    """Whether a node starts or waits for a copy of saved activations, or a transfer within the tensor group."""
    handle = node.all_input_nodes[0] if node.target is ops.wait else node
    return handle.target is ops.start and bool(collective_of(handle).stashes or collective_of(handle).redistribution)


def _serves_collectives(node: fx.Node) -> bool:
    if _moves_activations(node):
        return False
    if node.op == "placeholder":
        return value_of(node).role is Role.WEIGHT and ops.is_lasting(node)
    return node.target in (ops.start, ops.wait, ops.apply, ops.free)


def _named(instruction: Instruction, node: fx.Node, recorder: Recorder) -> Instruction:
    subject: Any = node.args[0] if node.args else None
    if node.target is ops.run:
        name, activity = subject.name, Activity.COMPUTATION
    elif node.target is ops.call:
        name, activity = repr(subject), Activity.TASK
    else:
        return instruction

    def named(run: Run) -> None:
        with recorder.span("", name, activity):
            instruction(run)

    return named


def _accumulate(total: Any, term: Any, dtype: torch.dtype | None) -> Any:
    if total is None or term is None:
        return total if term is None else term.to(dtype)
    return total.add_(term)
