"""Carries out a `Collective` of the IR that moves a bundle. Its sizes are worked out as it starts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ...ir import Collective, Kind
from ...ir.bundles import Bundle
from ...ir.ops import COMPUTE
from ..collectives import Transfer
from ..comm_context import CommContext
from ..recorder import TransferInfo
from .batches import Batches, Parts, Tensors


class Messenger:
    """Launches one send, receive or all-to-all."""

    def __init__(self, collective: Collective, bundle: Bundle, comm_context: CommContext) -> None:
        (step,) = collective.steps
        self._kind, self._stream, self._bundle, self._comm_context = step.kind, collective.stream, bundle, comm_context
        self._ranks = comm_context.group(step.axis, step.members)
        self._me = self._ranks.index(comm_context.rank)
        self._doing = f"the exchange of {bundle.name}" if step.kind is Kind.ALL_TO_ALL else f"{step.kind} {bundle.name}"

    def start(self, batches: Batches, operand: Any) -> Transfer:
        return self._all_to_all(batches, operand) if self._kind is Kind.ALL_TO_ALL else self._message(batches, operand)

    def _all_to_all(self, batches: Batches, parts: Parts) -> Transfer:
        others = [member for member in range(len(self._ranks)) if member != self._me]
        received = {member: batches.expected(self._bundle.kind, member) for member in others}
        sends = {member: parts[member].values() for member in others}
        receives = {member: received[member].values() for member in others}
        return self._launch(sends, receives, received | {self._me: parts[self._me]})

    def _message(self, batches: Batches, sent: Tensors | None) -> Transfer:
        plan, frame, *_ = batches.microbatches[self._bundle.microbatch]
        stage = plan.stages[self._bundle.stage]
        values, orders, peer = stage.values_in(self._bundle), stage.orders, 1 - self._me
        if frame is None or not values:
            return Transfer([{}])
        if sent is None:
            held = {value.key: batches.empty(value, frame.sizes, orders.get(value.key)) for value in values}
        else:
            held = {value.key: sent[value.key] for value in values}
            # An opaque module may give no gradient where the trace has one.
            held |= {v.key: batches.empty(v, frame.sizes).zero_() for v in values if held[v.key] is None}
        tensors = {peer: [tensor.permute(orders[key]) if key in orders else tensor for key, tensor in held.items()]}
        return self._launch({}, tensors, held) if sent is None else self._launch(tensors, {}, {})

    def _launch(
        self, sends: Mapping[int, Iterable[Tensor]], receives: Mapping[int, Iterable[Tensor]], result: Any
    ) -> Transfer:
        comm_context, stream, doing = self._comm_context, self._stream, self._doing
        outgoing = {peer: [t.to(comm_context.device).contiguous().view(-1) for t in ts] for peer, ts in sends.items()}
        incoming = {peer: [tensor.view(-1) for tensor in tensors] for peer, tensors in receives.items()}
        nbytes = sum(tensor.nbytes for tensors in (*outgoing.values(), *incoming.values()) for tensor in tensors)
        operation = "exchange" if outgoing and incoming else "send" if outgoing else "recv"
        job = comm_context.transport.channel(stream, self._ranks).exchange(outgoing, incoming)
        event = comm_context.launch(stream, job, doing, TransferInfo(operation, nbytes, self._ranks))
        transfer = Transfer([result], comm_context, event, doing, (outgoing, incoming))
        if stream == COMPUTE:
            transfer.wait()
        return transfer
