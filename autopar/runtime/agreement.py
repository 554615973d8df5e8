"""Makes ranks that run different graphs issue the same sequence of collectives."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import fx

from ..capture import Capture
from ..distributed.control.plane import ControlPlane
from ..ir import Plan, Role, calls, collective_of, ops, value_of
from ..ir.aten import owner, results_of, written
from ..ir.order import Order
from ..ir.rewrite import placeholders
from ..ir.values import Key, Sizes
from .edits import Edits


class Planner(Protocol):
    """The passes, as the runtime sees them."""

    def admit(self, capture: Capture, sizes: Sizes) -> None:
        """Refuse a call that would exceed the memory limit."""

    def own_order(self, capture: Capture) -> Order:
        """The order that suits this capture best."""

    def plan(self, capture: Capture, order: Order, reduces: bool = True, accumulates: bool = False) -> Plan: ...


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

    @staticmethod
    def of(plan: Plan) -> Executable:
        (program,) = plan.programs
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
        )


def _sequence(plan: Plan) -> str:
    collectives = [collective_of(node) for graph in plan.graphs() for node in calls(graph, ops.start)]
    digest = _digest([(repr(c), c.names, str(c.dtype), c.stream) for c in collectives])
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

    def __init__(self, planner: Planner, control: ControlPlane) -> None:
        self._planner, self._control = planner, control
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
            found = order, Executable.of(self._planner.plan(capture, order, reduces, accumulates))
        plans[reduces, accumulates] = order, found[1]
        return found[1]

    def settle(self, doing: str, capture: Capture, connect: Callable[[Plan], None]) -> Order:
        """Return the agreed order, which is negotiated only the first time.

        With whole weights any order of reductions suits any graph, so the first one stays.
        """
        if capture.trainable not in self._orders:
            self.negotiate(doing, capture, {}, connect)
        return self._orders[capture.trainable]

    def negotiate(
        self,
        doing: str,
        capture: Capture,
        facts: Mapping[str, Any],
        connect: Callable[[Plan], None],
        edits: Edits | None = None,
    ) -> Order:
        """Collective: agree on an order that every rank's graph can follow. It changes only if a graph needs that."""
        order, own = self._orders.get(capture.trainable, Order()), self._planner.own_order(capture)
        covered = capture.trainable in self._orders and (
            (self._covered.get(capture) is order and (order.spare or 0) <= (own.spare or 0))
            or order.merged(own) == order
        )
        facts = {**facts, "requires_grad of each parameter": "".join("01"[flag] for flag in capture.trainable)}
        # A plugin may treat a new graph otherwise than the others' graphs, even under the same order.
        unchecked = capture not in self._covered
        flags = int(not covered) | unchecked << 1 | (edits.flags() if edits else 0) << 2
        of_edits, flags = divmod(self._control.check_equal(doing, facts, flags).result(), 1 << 2)
        if edits:
            edits.verify(of_edits)
        if flags & 1:
            self.negotiations += 1
            # Most ranks have the same graph, and only the first of each kind sends its order.
            digests = self._control.all_gather_object(doing, _digest(own.to_json()))
            first = digests.index(_digest(own.to_json())) == dist.get_rank()
            for wanted in filter(None, self._control.all_gather_object(doing, own.to_json() if first else None)):
                order = order.merged(Order.from_json(wanted))
            self._orders[capture.trainable] = order
        if flags:
            executable = self.executable(capture, order, True, False)
            self._control.check_equal(doing, {"collectives": executable.sequence}).result()
            connect(executable.plan)
        self._covered[capture] = order
        return order
