"""The transport for CPUs, which builds collectives from messages between pairs.

gloo's own reduce-scatter sends twice the bytes, and its all-gather copies twice.
"""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...torch_compat.autograd import unprofiled
from ..control.plane import abort_group
from ..members import Members
from .channel import Channel, Job, Messages, Transport

#: A message costs about as much as copying this much, so smaller tensors travel packed together.
PACKED_BYTES = 128 * 1024

_ROUNDS = 8  # the most exchanges on one channel
_NEVER = datetime.timedelta(days=365)  # the control plane decides when a rank is too late


class GlooTransport(Transport):
    """Opens channels over gloo, with one group of all ranks for each stream."""

    def __init__(self, members: Members, name: str) -> None:
        self._store = dist.PrefixStore(f"autopar/{name}", members.store)
        self._rank, self._size = members.rank, members.size
        self._groups: dict[str, Any] = {}
        self._uses: Counter[tuple[str, int]] = Counter()

    def prepare(self, stream: str, groups: Sequence[Sequence[int]]) -> None:
        if stream not in self._groups:
            store = dist.PrefixStore(stream, self._store)
            self._groups[stream] = dist.ProcessGroupGloo(store, self._rank, self._size, _NEVER)

    def channel(self, stream: str, ranks: Sequence[int]) -> Channel:
        # Later rounds are posted from a thread, in no fixed order with other channels', so each round has its own tag.
        self._uses.update((stream, rank) for rank in ranks)
        tags = [self._uses[stream, rank] % 2**27 * _ROUNDS for rank in ranks]
        return _Channel(ranks, self._rank, self._groups[stream], tags)

    def abort(self) -> None:
        for group in list(self._groups.values()):
            abort_group(group)


class _Channel(Channel):
    def __init__(self, ranks: Sequence[int], rank: int, group: Any, tags: list[int]) -> None:
        super().__init__(ranks, rank)
        self._group, self._tags, self._round = group, tags, 0

    def exchange(self, sends: Messages, receives: Messages) -> Job:
        works: list[Any] = []
        packed: list[tuple[Tensor, list[Tensor]]] = []
        # A message that a profiler has seen, and that ends after it has stopped, writes to its freed memory.
        with unprofiled():
            # Receives come first: posted after the sends, they would make the two directions take turns.
            for peer, tensors in receives.items():
                large, small = _sort(tensors)
                buffers = [parts[0].new_empty(sum(map(len, parts))) for parts in small]
                packed += zip(buffers, small)
                works += self._post(self._group.recv, buffers + large, peer)
            for peer, tensors in sends.items():
                large, small = _sort(tensors)
                works += self._post(self._group.send, [*map(torch.cat, small), *large], peer)
        self._round += 1
        yield works
        for buffer, parts in packed:
            torch.split_with_sizes_copy(buffer, list(map(len, parts)), out=parts)

    def _post(self, post: Any, tensors: list[Tensor], peer: int) -> list[Any]:
        return [post([tensor], self.ranks[peer], self._tags[peer] + self._round) for tensor in tensors]


def _sort(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The tensors that travel alone, and the sets of one dtype that travel together."""
    large, small = [], dict[torch.dtype, list[Tensor]]()
    for tensor in tensors:
        if tensor.nbytes >= PACKED_BYTES:
            large.append(tensor)
        elif tensor.nbytes:
            small.setdefault(tensor.dtype, []).append(tensor)
    large += (parts[0] for parts in small.values() if len(parts) == 1)
    return large, [parts for parts in small.values() if len(parts) > 1]
