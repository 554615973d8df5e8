"""Makes ranks that run different graphs issue the same sequence of collectives."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import fx

from ..capture import Call, Capture, Captures
from ..distributed.control.plane import ControlPlane
from ..ir import Axis, Plan, Role, calls, collective_of, ops, value_of
from ..ir.aten import owner, results_of, written
from ..ir.order import Order
from ..ir.rewrite import placeholders
from ..ir.values import Key, Sizes
from ..ir.variants import Variant
from .comm_context import CommContext, StreamUse
from .edits import Edits


class Planner(Protocol):
    """The passes, as the runtime sees them."""

    captures: Captures

    @property
    def is_cut(self) -> bool:
        """Whether the stages are known, so that parameters can be placed."""

    def cut(self, call: Call) -> None: ...

    def placement(self) -> Plan: ...

    def capture(self, call: Call) -> tuple[Capture, Sizes]:
        """Capture a call, or refuse it."""

    def outline(self, capture: Capture) -> Plan:
        """The plan as far as its regions."""

    def own_order(self, capture: Capture) -> Order:
        """The order that suits this capture best."""

    def plan(self, capture: Capture, order: Order, reduces: bool = True, accumulates: bool = False) -> Plan: ...

    def lower(self, variant: Variant) -> fx.Graph: ...


@dataclass(frozen=True)
class Executable:
    """A plan, and what the engine asks about it at every step."""

    plan: Plan
    forward: fx.Graph
    backward: Any
    saved: list[Key]  # what backward takes from forward's operands and results
    differentiable: list[Key]  # the operands, weights aside, that get a gradient
    read_in_backward: list[str]
    touches_buffers: bool
    transformed: set[str]  # the gradients to which a plugin applies a function
    written: set[Key]  # the buffers that the graph itself writes
    sequence: str  # a digest of its collectives
    streams: list[StreamUse]

    @staticmethod
    def of(plan: Plan, pp_rank: int) -> Executable:
        program = plan.programs[pp_rank]
        assert program.forward and plan.trace
        taken = placeholders(program.backward) if program.backward else {}
        gradients = results_of(program.backward) if program.backward else {}
        fed = (Role.TANGENT, Role.PENDING)
        regions: list[Any] = [node.args[0] for node in calls(program.backward or fx.Graph(), ops.run)]
        targets = [owner(target) for node in plan.trace.graph.nodes for target in written(node)]
        applied = calls(program.backward or fx.Graph(), ops.apply)
        changed = [value_of(node) for node in applied if not isinstance(node.args[0], ops.Cast)]
        return Executable(
            plan,
            program.forward,
            program.backward,
            saved=sorted(
                k for k, n in taken.items() if k.role not in fed and (k.role is not Role.WEIGHT or n.meta.get("kept"))
            ),
            differentiable=[k for k in placeholders(plan.trace.graph) if Key(Role.INPUT_GRADIENT, str(k)) in gradients],
            read_in_backward=sorted({v.name for r in regions for v in r.operands if v.role is Role.WEIGHT}),
            touches_buffers=bool(plan.trace.opaque or targets),
            transformed={value.name for value in changed if value.role is Role.GRADIENT},
            written={target.meta["value"].key for target in targets if target.op == "placeholder"},
            sequence=_sequence(plan),
            streams=streams_of(plan),
        )


def streams_of(plan: Plan) -> list[StreamUse]:
    """The streams and groups that the collectives of any rank use under a plan."""
    collectives = (collective_of(node) for graph in plan.graphs() for node in calls(graph, ops.start))
    return list(dict.fromkeys((c.stream, step.axis, step.members) for c in collectives for step in c.steps))


def _sequence(plan: Plan) -> str:
    collectives = [collective_of(node) for graph in plan.graphs() for node in calls(graph, ops.start)]
    digest = _digest([(repr(c.steps), c.names, str(c.dtype), c.stream) for c in collectives])
    return f"sequence {digest}, after the passes {', '.join(plan.strategy.passes)}" if plan.strategy.passes else digest


def agree_on_placement(placed: Plan, control: ControlPlane) -> None:
    """Collective: refuse a plugin that decides otherwise on some rank, before any rank acts on it."""
    if placed.strategy.passes:
        placements = {name: repr((p.state, p.weight, p.compute_dtype)) for name, p in placed.parameters.items()}
        control.check_equal(
            "compile", {"collectives": _sequence(placed), "placements after the passes": placements}
        ).result()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Agreement:
    """The agreed order for each set of trainable parameters, and each capture's plans under it."""

    def __init__(self, planner: Planner, comm_context: CommContext) -> None:
        self._planner, self._comm_context, self._control = planner, comm_context, comm_context.control
        self._pp_rank = comm_context.mesh.coordinate(comm_context.rank, Axis.PIPELINE)
        self._orders: dict[tuple[bool, ...], Order] = {}
        # Orders are compared by identity: hashing one at every step would cost time in the number of parameters.
        self._plans: WeakKeyDictionary[Capture, dict[tuple[bool, bool], tuple[Order, Executable]]] = WeakKeyDictionary()
        self._covered: WeakKeyDictionary[Capture, Order] = WeakKeyDictionary()
        #: How often ranks have had to exchange their orders.
        self.negotiations = 0

    def order_for(self, capture: Capture) -> Order:
        """Return the order for a forward that needs no other rank: the agreed one, or else the capture's own."""
        return self._orders.get(capture.trainable) or self._planner.own_order(capture)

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
        if capture.trainable not in self._orders:
            self.negotiate(doing, [capture], {})
        return self._orders[capture.trainable]

    def negotiate(
        self,
        doing: str,
        captures: Sequence[Capture],
        facts: Mapping[str, Any],
        edits: Edits | None = None,
        kind: tuple[bool, bool] = (True, False),
    ) -> Order:
        """Collective: agree on an order that all ranks' captures can follow. It changes only if one needs that.

        Ranks compare the collectives of the plans of this `kind`: whether they reduce, and whether they accumulate.
        """
        trainable, distinct = captures[0].trainable, list(dict.fromkeys(captures))
        order = self._orders.get(trainable, Order())
        covered = trainable in self._orders and all(self._covers(order, capture) for capture in distinct)
        facts = {**facts, "requires_grad of each parameter": "".join("01"[flag] for flag in trainable)}
        # A plugin may treat a new graph otherwise than the others' graphs, even under the same order.
        unchecked = any(capture not in self._covered for capture in distinct)
        flags = int(not covered) | unchecked << 1 | (edits.flags() if edits else 0) << 2
        of_edits, flags = divmod(self._control.check_equal(doing, facts, flags).result(), 1 << 2)
        if edits:
            edits.verify(of_edits)
        if flags & 1:
            own = functools.reduce(Order.merged, map(self._planner.own_order, distinct))
            order = self._orders[trainable] = self._merged_with_all(doing, order, own)
        if flags:
            executables = [self.executable(capture, order, *kind) for capture in distinct]
            sequences = " and ".join(sorted({executable.sequence for executable in executables}))
            self._control.check_equal(doing, {"collectives": sequences}).result()
            self._comm_context.connect(executables[0].streams)
        for capture in distinct:
            self._covered[capture] = order
        return order

    def _covers(self, order: Order, capture: Capture) -> bool:
        own = self._planner.own_order(capture)
        known = self._covered.get(capture) is order and (order.spare or 0) <= (own.spare or 0)
        return known or order.merged(own) == order

    def _merged_with_all(self, doing: str, order: Order, own: Order) -> Order:
        """Collective: merge every rank's own order into `order`."""
        self.negotiations += 1
        # Most ranks have the same graph, and only the first of each kind sends its order.
        digests = self._control.all_gather_object(doing, _digest(own.to_json()))
        first = digests.index(_digest(own.to_json())) == dist.get_rank()
        for wanted in filter(None, self._control.all_gather_object(doing, own.to_json() if first else None)):
            order = order.merged(Order.from_json(wanted))
        return order
