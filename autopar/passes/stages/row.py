"""Writes one pipeline rank's row of a schedule out as a graph."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...ir import Axis, Collective, Kind, Owned, Plan, Role, Step, ops, value_of
from ...ir.bundles import (
    OWN_INPUTS,
    OWN_OUTPUTS,
    STAGE_INPUTS,
    STAGE_OUTPUTS,
    SUMS,
    BodyCall,
    Bundle,
    BundleKind,
    BundleSignature,
    Phase,
    join_signature,
    split_signature,
)
from ...ir.pipeline import Staging, body_name
from ...ir.rewrite import add_op, add_placeholder, add_results, add_start, add_wait, new_graph
from ...ir.values import Key
from ...schedules import Action, ActionKind

_PHASES = dict(zip((ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD, ActionKind.WEIGHT_GRAD), Phase))


class RowWriter:
    """Builds the forward graph of one pipeline rank. `called` collects the names of the bodies that it calls."""

    def __init__(self, plan: Plan, staging: Staging, pp_rank: int) -> None:
        self.plan, self.staging, self.pp_rank = plan, staging, pp_rank
        self.graph, self.nodes = new_graph(), dict[Key, fx.Node]()
        self.called: set[str] = set()
        self.links = staging.links()
        self.in_flight: dict[int, deque[fx.Node]] = defaultdict(deque)  # by peer

    def write(self, actions: Sequence[Action]) -> fx.Graph:
        plan, staging, parameters = self.plan, self.staging, self.plan.at(self.pp_rank).parameters
        unreduced = set(staging.stages_at(self.pp_rank))
        owed = {name: None for name, parameter in parameters.items() if parameter.trainable and plan.trains}
        self.nodes[OWN_INPUTS.key] = add_placeholder(self.graph, OWN_INPUTS)
        self.exchange(OWN_INPUTS, STAGE_INPUTS)
        self.emit(ops.split, split_signature(plan.microbatches))
        if plan.trains:
            self.emit(ops.pack, BundleSignature((), (SUMS,)))
        for action in actions:
            stage, kind, microbatch = action
            if kind in _PHASES:
                self.call(BodyCall.of(stage, _PHASES[kind], microbatch or 0, staging.placement, plan.trains))
            elif kind is ActionKind.UNSHARD:
                self.pack_weights(stage)
            elif kind is ActionKind.REDUCE_GRAD:
                unreduced.remove(stage)
                later = {name for other in unreduced for name in staging.weights_of(other)}
                ready = [name for name in reversed(staging.weights_of(stage)) if name in owed and name not in later]
                self.take([name for name in ready if parameters[name].state.pipeline == Owned((self.pp_rank,))])
            elif kind is not ActionKind.RESHARD:  # a bundle of weights is freed after its last reader
                self.post(action)
        # Pipeline ranks reduce the weights that they share last, and all in one order.
        self.take([name for name in owed if Key(Role.GRADIENT, name) not in self.nodes])
        self.emit(ops.join, join_signature(staging.stages_at(self.pp_rank), plan.microbatches))
        self.exchange(STAGE_OUTPUTS, OWN_OUTPUTS)
        for handles in self.in_flight.values():
            for handle in handles:
                self.wait(handle)
        returned = {key: node for key, node in self.nodes.items() if key.role is Role.GRADIENT}
        add_results(self.graph, {OWN_OUTPUTS.key: self.nodes[OWN_OUTPUTS.key], **returned})
        return self.graph

    def emit(self, op: Callable[..., Any], subject: BundleSignature | BodyCall) -> None:
        for node in add_op(self.graph, op, subject, [self.nodes[value.key] for value in subject.operands]):
            self.nodes[value_of(node).key] = node

    def wait(self, handle: fx.Node) -> None:
        (node,) = add_wait(self.graph, handle)
        self.nodes[value_of(node).key] = node

    def exchange(self, before: Bundle, after: Bundle) -> None:
        collective = Collective((Step(Kind.ALL_TO_ALL, Axis.PIPELINE),), (before,), (after,), torch.uint8)
        self.wait(add_start(self.graph, collective, [self.nodes[before.key]]))

    def pack_weights(self, stage: int) -> None:
        values = tuple(self.plan.parameters[name].whole for name in self.staging.weights_of(stage))
        for value in values:
            if value.key not in self.nodes:
                self.nodes[value.key] = add_placeholder(self.graph, value)
        self.emit(ops.pack, BundleSignature(values, (Bundle.of(BundleKind.WEIGHTS, stage),)))

    def take(self, names: Sequence[str]) -> None:
        if names:
            self.emit(ops.unpack, BundleSignature((SUMS,), tuple(map(self.plan.summed, names))))

    def post(self, action: Action) -> None:
        """Start a send or a receive."""
        sends = action.kind in (ActionKind.SEND_F, ActionKind.SEND_B)
        send = action if sends else action.other_end
        kind = BundleKind.GRADIENTS if send.kind is ActionKind.SEND_B else BundleKind.ACTIVATIONS
        bundle = Bundle.of(kind, send.stage, send.microbatch or 0)
        sender, receiver = self.staging.placement[bundle.stage], self.staging.placement[bundle.reader]
        pair = min(sender, receiver), max(sender, receiver)
        step = Step(Kind.SEND if sends else Kind.RECEIVE, Axis.PIPELINE, members=pair)
        collective = Collective((step,), (bundle.at(sender),), (bundle.at(receiver),), torch.uint8, self.links[pair])
        operand = self.nodes[bundle.key] if sends else self.graph.call_function(ops.absent, collective.operands)  # type: ignore[arg-type]
        self.in_flight[receiver if sends else sender].append(add_start(self.graph, collective, [operand]))

    def call(self, body: BodyCall) -> None:
        for bundle in body.operands:
            # Transfers with one peer end in order, so the sends before a receive are done with it, and can be freed.
            while bundle.key not in self.nodes:
                self.wait(self.in_flight[self.staging.placement[bundle.stage]].popleft())
        self.called.add(body_name(body.stage, body.phase))
        self.emit(ops.call, body)
