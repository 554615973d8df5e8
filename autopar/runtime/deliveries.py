"""Carries out a `Collective` of the IR that moves rows between tokens and experts, or their counts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed.log import logger
from ..ir import Axis, Collective, Kind
from ..ir.ops import COMPUTE
from ..ir.redistribution import Delivery
from ..kernels.routing import RECEIVED, SENT
from .collectives import Transfer
from .comm_context import CommContext
from .recorder import TransferInfo


class Courier:
    """Launches one delivery. A rank without an operand has no tokens, or no gradient for them."""

    def __init__(self, collective: Collective, comm_context: CommContext) -> None:
        moved: Any = collective.redistribution
        self._moved: Delivery = moved
        self._collective, self._comm_context, self._ranks = collective, comm_context, comm_context.group(Axis.EXPERT)
        self._me, self._doing = self._ranks.index(comm_context.rank), f"{collective!r} of {collective.names[0]}"
        self._chunk, self._to_experts = moved.source.chunk, moved.target.at_experts
        self._row = tuple(map(int, moved.shape[1:]))

    def start(self, fed: int, rows: Tensor | None, counts: Tensor | None = None) -> Transfer:
        """`fed` has a bit for each layer whose backward has anything to do."""
        if counts is None:
            return Transfer([self._exchange_counts(rows)])
        if self._moved.backward and not fed >> self._moved.layer & 1:
            return Transfer([None])
        by_rank = counts[:, :, self._chunk, 0].tolist()
        leaving, arriving = (by_rank[side] for side in ((SENT, RECEIVED) if self._to_experts else (RECEIVED, SENT)))
        transfer = self._launch(rows, leaving, arriving)
        if self._collective.stream == COMPUTE:
            transfer.wait()
        return transfer

    def _exchange_counts(self, own: Tensor | None) -> Tensor:
        """Return on the host what this rank sends and what it receives. This waits for the device."""
        ones = [1] * len(self._ranks)
        own = self._zeros(len(ones)) if own is None else own
        (received,) = self._launch(own, ones, ones).wait()
        counts = torch.stack([own, received]).cpu()
        if logger.enabled:
            logger.add_load(self._moved.layer, int(counts[RECEIVED, :, :, 1:].sum()))
        return counts

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, *self._row, dtype=self._collective.dtype, device=self._comm_context.device)

    def _launch(self, rows: Tensor | None, leaving: Sequence[int], arriving: Sequence[int]) -> Transfer:
        comm_context, stream, width = self._comm_context, self._collective.stream, math.prod(self._row)
        rows = self._zeros(sum(leaving)) if rows is None else rows.contiguous()
        result = rows.new_empty(sum(arriving), *self._row)
        sends, receives = (
            tensor.view(-1).split([count * width for count in each])
            for tensor, each in ((rows, leaving), (result, arriving))
        )
        receives[self._me].copy_(sends[self._me])
        channel = comm_context.transport.channel(stream, self._ranks)
        job = channel.exchange(*({peer: [each[peer]] for peer in channel.others} for each in (sends, receives)))
        # Sizes change with every call, and the log has a row for each. So it gets the nearest power of two.
        nbytes = 2 ** round(math.log2(max(rows.nbytes, 1)))
        event = comm_context.launch(stream, job, self._doing, TransferInfo(str(Kind.ALL_TO_ALL), nbytes, self._ranks))
        return Transfer([result], comm_context, event, self._doing, rows)
