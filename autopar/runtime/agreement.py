"""Makes ranks that run different graphs issue the same sequence of collectives."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import fx

from ..capture import Call, Capture, Captures
from ..distributed.control.plane import ControlPlane
from ..ir import Axis, Plan, Role, calls, collective_of, ops, value_of
from ..ir.aten import owner, results_of, written
from ..ir.order import Order
from ..ir.redistribution import Delivery
from ..ir.rewrite import deliveries, placeholders, redistributions, regions_of
from ..ir.rewrite import gradients as gradients_of
from ..ir.values import Key, Sizes
from ..ir.variants import Variant
from .comm_context import CommContext, StreamUse
from .edits import Edits


class Planner(Protocol):
    """The passes, as the runtime sees them."""

    captures: Captures

    @property
    def is_cut(self) -> bool:
        """Whether the stages and the splits are known, so that parameters can be placed."""

    def cut(self, call: Call) -> None: ...

    def placement(self) -> Plan: ...

    def capture(self, call: Call) -> tuple[Capture, Sizes]:
        """Capture a call, or refuse it."""

    def together(self, captures: Sequence[Capture]) -> Capture:
        """What to plan for the calls of a tensor group's members."""

    def unsplit(self, apart: bool = False) -> Planner:
        """The planner for whole layers and sequences, with the same captures or with its own."""

    def outline(self, capture: Capture) -> Plan:
        """The plan as far as its regions."""

    def own_order(self, capture: Capture) -> Order:
        """The order that suits this capture best."""

    def plan(self, capture: Capture, order: Order, reduces: bool = True, accumulates: bool = False) -> Plan: ...

    def for_layer(self, path: str, forward: Callable[..., Any], parameters: dict[str, Any], fuses: bool) -> Planner:
        """The planner for a layer that eager code calls."""

    def run_in_chunks(self, graph: fx.Graph, step: int, /) -> None:
        """Rewrite a graph of wide ops to run in chunks of tokens, if it can."""

    def lower(self, variant: Variant, fuses: bool = True) -> fx.Graph: ...


@dataclass(frozen=True)
class Executable:
    """A plan, and what the engine asks about it at every step."""

    plan: Plan
    forward: fx.Graph
    backward: Any
    saved: list[Key]  # what backward takes from forward's operands and results
    differentiable: list[Key]  # the operands, weights aside, that get a gradient
    read_in_backward: list[str]
    read_by_graphs: set[str]  # the weights that traced code reads
    touches_buffers: bool
    transformed: set[str]  # the gradients to which a plugin applies a function
    transforms_early: bool  # a plugin does that to a schedule's gradients, before the loss's scale is known
    written: set[Key]  # the buffers that the graph itself writes
    sequence: str  # a digest of its collectives
    transfers: str  # and of the activations that travel in its tensor group, as far as all members name them alike
    deliveries: str  # and of those between tokens and experts
    #: For each layer of experts, the tangents without all of which its backward has nothing to do, if there are such.
    feeding: dict[int, frozenset[str] | None]
    streams: list[StreamUse]

    @staticmethod
    def of(plan: Plan, pp_rank: int) -> Executable:
        program = plan.programs[pp_rank]
        assert program.forward and plan.trace
        taken = placeholders(program.backward) if program.backward else {}
        gradients = results_of(program.backward) if program.backward else {}
        fed = (Role.TANGENT, Role.PENDING)
        regions = regions_of(program.backward)
        targets = [owner(target) for node in plan.trace.graph.nodes for target in written(node)]
        applied = calls(program.backward or fx.Graph(), ops.apply)
        changed = [value_of(node) for node in applied if not isinstance(node.args[0], ops.Cast)]
        delivered = [node for each in plan.programs if each.forward for node in gradients_of(each.forward).values()]
        traced = [region for region in program.regions if isinstance(region.body, fx.Graph)]
        return Executable(
            plan,
            program.forward,
            program.backward,
            saved=sorted(
                k for k, n in taken.items() if k.role not in fed and (k.role is not Role.WEIGHT or n.meta.get("kept"))
            ),
            differentiable=[k for k in placeholders(plan.trace.graph) if Key(Role.INPUT_GRADIENT, str(k)) in gradients],
            read_in_backward=sorted(
                plan.trace.reread.union(v.name for r in regions for v in r.operands if v.role is Role.WEIGHT)
            ),
            read_by_graphs={v.name for r in traced for v in r.operands if v.role is Role.WEIGHT},
            touches_buffers=bool(plan.trace.opaque or targets),
            transformed={value.name for value in changed if value.role is Role.GRADIENT},
            transforms_early=any(n.target is ops.apply and not isinstance(n.args[0], ops.Cast) for n in delivered),
            written={target.meta["value"].key for target in targets if target.op == "placeholder"},
            sequence=_sequence(plan),
            transfers=_transfers(plan),
            deliveries=_deliveries(plan),
            feeding=_feeding(program.backward),
            streams=streams_of(plan),
        )


def streams_of(plan: Plan) -> list[StreamUse]:
    """The streams and groups that the collectives of any rank use under a plan."""
    collectives = (collective_of(node) for graph in plan.graphs() for node in calls(graph, ops.start))
    return list(dict.fromkeys((c.stream, step.axis, step.members) for c in collectives for step in c.steps))


def _sequence(plan: Plan) -> str:
    collectives = [collective_of(node) for graph in plan.graphs() for node in calls(graph, ops.start)]
    # Each team has its own transfers of activations.
    agreed = (c for c in collectives if c.steps and (not c.redistribution or isinstance(c.redistribution, Delivery)))
    digest = _digest([(repr(c.steps), bool(c.redistribution) or c.names, str(c.dtype), c.stream) for c in agreed])
    return f"sequence {digest}, after the passes {', '.join(plan.strategy.passes)}" if plan.strategy.passes else digest


def _transfers(plan: Plan) -> str:
    found = []
    for collective in (collective_of(node) for graph in plan.graphs() for node in redistributions(graph)):
        moved: Any = collective.redistribution
        if moved.axis is Axis.CONTEXT:  # that group's members have one plan
            continue
        widths = [size if isinstance(size, int) else None for size in moved.shape]
        found.append((repr(moved), moved.batch, widths, str(collective.dtype), collective.stream))
    return _digest(found)


def _deliveries(plan: Plan) -> str:
    found = [moved for graph in plan.graphs() for moved in deliveries(graph)]
    return _digest([repr((m.layer, m.work, m.batch, m.source, m.shape[1:])) for m in found]) if found else ""


def _feeding(backward: fx.Graph | None) -> dict[int, frozenset[str] | None]:
    found: dict[int, frozenset[str] | None] = {}
    for moved in [moved for moved in deliveries(backward) if moved.backward] if backward else ():
        known = found.get(moved.layer, frozenset())
        found[moved.layer] = None if known is None or moved.tangents is None else known | moved.tangents
    return found


def agree_on_placement(placed: Plan, control: ControlPlane) -> None:
    """Collective: refuse a plugin that decides otherwise on some rank, before any rank acts on it."""
    if placed.strategy.passes:
        placements = {name: repr((p.state, p.weight, p.compute_dtype)) for name, p in placed.parameters.items()}
        control.check_equal(
            "compile", {"collectives": _sequence(placed), "placements after the passes": placements}
        ).result()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class _AnyRank(IntFlag):
    """What holds for a capture of at least one rank."""

    UNCOVERED = auto()  # it cannot follow the agreed order
    NEW = auto()
    BY_LAYER = auto()  # it has an opaque module with layers
    VALIDATES = auto()


class Agreement:
    """The agreed order for each set of trainable parameters, and each capture's plans under it."""

    def __init__(self, planner: Planner, comm_context: CommContext) -> None:
        self._planner, self._comm_context, self._control = planner, comm_context, comm_context.control
        self._pp_rank = comm_context.mesh.coordinate(comm_context.rank, Axis.PIPELINE)
        self._orders: dict[Hashable, Order] = {}
        # Orders are first compared by identity: their contents would cost time in the number of parameters.
        self._plans: WeakKeyDictionary[Capture, dict[tuple[bool, bool], tuple[Order, Executable]]] = WeakKeyDictionary()
        self._covered: WeakKeyDictionary[Capture, Order] = WeakKeyDictionary()
        #: How often ranks have had to exchange their orders.
        self.negotiations = 0
        #: Whether, in the latest negotiation, any rank had a module to run layer by layer, or a capture to validate.
        self.by_layer = self.validates = False

    def _key(self, capture: Capture) -> Hashable:
        """Which captures share an order. A pipeline's evaluation keeps weights too, and must not hold training back."""
        return capture.trainable, self._comm_context.mesh.pipeline > 1 and capture.mode.grad

    def order_for(self, capture: Capture) -> Order:
        """Return the order for a forward that needs no other rank: the agreed one, or else the capture's own."""
        return self._orders.get(self._key(capture)) or self._planner.own_order(capture)

    def proposal(self, capture: Capture) -> Order:
        """Return the agreed order if the capture can follow it, or else what this rank would make of that order."""
        order, own = self.order_for(capture), self._planner.own_order(capture)
        if self._covered.get(capture) is order and (order.spare or 0) <= (own.spare or 0):
            return order
        return order if (merged := order.merged(own)) == order else merged

    def executable(self, capture: Capture, order: Order, reduces: bool, accumulates: bool) -> Executable:
        plans = self._plans.setdefault(capture, {})
        found = plans.get((reduces, accumulates))
        if found is None or (found[0] is not order and found[0] != order):
            found = order, Executable.of(self._planner.plan(capture, order, reduces, accumulates), self._pp_rank)
        plans[reduces, accumulates] = order, found[1]
        return found[1]

    def settle(self, doing: str, capture: Capture) -> Order:
        """Return the agreed order, which is negotiated only the first time.

        With whole weights any order of reductions suits any graph, so the first one stays.
        """
        if self._key(capture) not in self._orders:
            self.negotiate(doing, capture, {})
        return self._orders[self._key(capture)]

    def negotiate(
        self,
        doing: str,
        capture: Capture,
        facts: Mapping[str, Any],
        edits: Edits | None = None,
        validates: bool = False,
    ) -> Order:
        """Collective: agree on an order, in a header of its own, and check that new plans have the same collectives."""
        facts = {**facts, **trainable_fact(capture.trainable)}
        # A plugin may treat a new graph otherwise than the others' graphs, even under the same order.
        flags = _AnyRank.UNCOVERED * (not self.covers([capture])) | _AnyRank.NEW * (capture not in self._covered)
        flags |= _AnyRank.BY_LAYER * bool(capture.trace.opaque_layers) | _AnyRank.VALIDATES * validates
        flags |= (edits.flags() if edits else 0) << len(_AnyRank)
        of_edits, flags = divmod(self._control.check_equal(doing, facts, flags).result(), 1 << len(_AnyRank))
        if edits:
            edits.verify(of_edits)
        order = self.follow(doing, [capture], bool(flags & _AnyRank.UNCOVERED))
        self.by_layer, self.validates = bool(flags & _AnyRank.BY_LAYER), bool(flags & _AnyRank.VALIDATES)
        if flags & (_AnyRank.UNCOVERED | _AnyRank.NEW):
            executable = self.executable(capture, order, True, False)
            self._control.check_equal(doing, {"collectives": executable.sequence}).result()
            self._comm_context.connect(executable.streams)
        return order

    def covers(self, captures: Sequence[Capture]) -> bool:
        """Whether there is an agreed order that these captures can follow."""
        return all(self.proposal(capture) is self._orders.get(self._key(capture)) for capture in captures)

    def follow(self, doing: str, captures: Sequence[Capture], uncovered: bool) -> Order:
        """Return the agreed order. If any rank's captures are `uncovered`, all ranks first merge their own into it."""
        key = self._key(captures[0])
        if uncovered:
            self.negotiations += 1
            own = functools.reduce(Order.merged, map(self._planner.own_order, dict.fromkeys(captures))).to_json()
            # Most ranks have the same graph, and only the first of each kind sends its order.
            first = self._control.all_gather_object(doing, _digest(own)).index(_digest(own)) == self._comm_context.rank
            for wanted in filter(None, self._control.all_gather_object(doing, own if first else None)):
                self._orders[key] = self._orders.get(key, Order()).merged(Order.from_json(wanted))
        for capture in captures:
            self._covered[capture] = self._orders[key]
        return self._orders[key]


def trainable_fact(trainable: Sequence[bool]) -> dict[str, str]:
    return {"requires_grad of each parameter": "".join("01"[flag] for flag in trainable)}
