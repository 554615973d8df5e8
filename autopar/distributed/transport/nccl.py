"""The transport for accelerators: the backend's own collectives, each over one flat buffer."""

from __future__ import annotations

import datetime
import gc
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...torch_compat.distributed import (
    all_gather_single,
    describe_group,
    nccl_options,
    process_groups,
    reduce_scatter_single,
)
from ...torch_compat.operators import foreach_copy_
from ..members import Members
from .channel import Channel, FlatBuffer, Job, Messages, Transport, drive
from .launch_order import warn_if_unordered

#: NCCL's fastest copies need each member's row to start at a multiple of this.
_ALIGNMENT_BYTES = 16
#: An abort can hang behind a kernel of the script's own, and must not hold back the error for ever.
_ABORT_SECONDS = 5
#: Averages are sums too: NCCL's own average cannot use NVLink SHARP.
_SUM = dist.ReduceOp.SUM

# torch's list of groups outlives a model, so their descriptions say whether one still needs them.
_IN_USE, _DROPPED = "autopar", "autopar-dropped"


def groups_in_use() -> list[str]:
    """The names of this rank's groups whose model is alive."""
    if _described(_IN_USE):
        gc.collect()  # a compiled model refers to itself
    return [group.group_name for group in _described(_IN_USE)]


def _described(description: str) -> list[Any]:
    groups: list[Any] = process_groups()
    return [group for group in groups if group.group_desc == description]


def _drop(groups: Iterable[Any]) -> None:
    for group in groups:
        describe_group(group, _DROPPED)


class NcclTransport(Transport):
    """Opens channels over the accelerator's backend, with a communicator for each stream and group of ranks."""

    def __init__(self, device: torch.device, timeout: float, members: Members, name: str) -> None:
        """`name` is the same on all members, and no other transport's."""
        self._members, self._name = members, name
        self._device, self._backend = device, dist.get_default_backend_for_device(device)
        # NCCL's watchdog kills the process. Ours must come first, since it names the rank at fault.
        self._timeout = datetime.timedelta(seconds=2 * timeout + 60)
        self._rank = members.rank
        if self._backend == "nccl" and members.size > 1:
            warn_if_unordered()
        self._prepared: set[tuple[str, tuple[int, ...]]] = set()
        self._groups: dict[tuple[str, tuple[int, ...]], Any] = {}
        weakref.finalize(self, _drop, self._groups.values()).atexit = False

    def destroy_dropped(self, in_use: Collection[str]) -> None:
        """Collective: free the communicators of models that are gone on every rank, oldest first.

        A finaliser cannot do that. Ranks collect their garbage at different times, and NCCL may wait for the peers.
        """
        present = set(self._members.global_ranks())
        for group in _described(_DROPPED):
            if group.group_name not in in_use and present.issuperset(dist.get_process_group_ranks(group)):
                self._finish_queued_work()
                dist.destroy_process_group(group)

    def prepare(self, stream: str, groups: Sequence[Sequence[int]]) -> None:
        for ranks in map(tuple, groups):
            if (stream, ranks) not in self._prepared:
                self._prepared.add((stream, ranks))
                self._finish_queued_work()
                name, options = f"{self._name}-{len(self._prepared)}", self._options()
                group = self._members.new_group(
                    ranks, name, self._backend, self._timeout, pg_options=options, group_desc=_IN_USE
                )
                if self._rank in ranks:
                    self._groups[stream, ranks] = group
                    self._open(self.channel(stream, ranks))

    def _options(self) -> Any:
        return nccl_options(self._timeout) if self._backend == "nccl" else None

    def _finish_queued_work(self) -> None:
        """Wait for the device. Making or destroying a communicator while another's kernels run can deadlock."""
        torch.get_device_module(self._device).synchronize(self._device)

    def _open(self, channel: Channel) -> None:
        """Make now the connections that NCCL would make at first use, when it holds the host until the peers come.

        The first call on a group must also involve all its members, which a later exchange need not. The two ends of
        a pipeline's link reach their first message at different times; larger groups exchange all at once.
        """
        if not channel.others:
            return
        mine, theirs = torch.zeros(2, 1, device=self._device)
        drive(channel.all_reduce([mine], 1))
        if len(channel.others) == 1:
            drive(channel.exchange({channel.others[0]: [mine]}, {channel.others[0]: [theirs]}))
        self._finish_queued_work()

    def channel(self, stream: str, ranks: Sequence[int]) -> Channel:
        return _Channel(ranks, self._rank, self._groups[stream, tuple(ranks)], self._members.global_ranks(ranks))

    def abort(self) -> None:
        """Abort all communicators at once.

        An abort frees memory, and so waits for the kernels of the communicators not yet aborted.
        """
        threads = [threading.Thread(target=group.abort, daemon=True) for group in list(self._groups.values())]
        for thread in threads:
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once the script has ended
                thread.run()
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))


class _Channel(Channel):
    """A channel over one communicator.

    Collectives are synchronous calls: NCCL then queues them on the current stream, and the host goes on.
    """

    def __init__(self, ranks: Sequence[int], rank: int, group: Any, global_ranks: Sequence[int]) -> None:
        super().__init__(ranks, rank)
        self._group, self._global_ranks = group, global_ranks

    def exchange(self, sends: Messages, receives: Messages) -> Job:
        operations = [
            dist.P2POp(operation, _bytes(tensor), self._global_ranks[peer], self._group)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensors in messages.items()
            for tensor in tensors
            if tensor.numel()
        ]
        yield dist.batch_isend_irecv(operations) if operations else ()

    def gather(self, tensors: Sequence[FlatBuffer], *, rows: bool = False) -> Job:
        yield ()
        if not rows:
            for member, parts in self._by_owner(tensors):
                flat = _joined(parts, fill=member == self.me)
                dist.broadcast(_bytes(flat), self._global_ranks[member], self._group)
                if member != self.me:
                    _share_out(flat, parts)
            return
        if len(tensors) == 1 and self._is_even(tensors[0]):
            all_gather_single(_bytes(tensors[0].whole), _bytes(tensors[0].part(self.me)), self._group)
            return
        table, columns = self._table(tensors)
        for tensor, column in zip(tensors, columns):
            mine = tensor.part(self.me)
            column[self.me, : len(mine)] = mine
        all_gather_single(_bytes(table.view(-1)), _bytes(table[self.me]), self._group)
        for tensor, column in zip(tensors, columns):
            for whole, cells in _matching(tensor.whole, column):
                whole.copy_(cells)

    def reduce(
        self, tensors: Sequence[FlatBuffer], results: Sequence[Tensor], divisor: int, *, rows: bool = False
    ) -> Job:
        yield ()
        if not rows:
            for member, parts in self._by_owner(tensors):
                flat = _joined(parts, fill=True)
                dist.reduce(_real(_divided(flat, divisor)), self._global_ranks[member], _SUM, self._group)
                if member == self.me:
                    _share_out(flat, [result for result in results if result.numel()])
            return
        if len(tensors) == 1 and self._is_even(tensors[0]) and results[0].dtype == tensors[0].whole.dtype:
            reduce_scatter_single(_real(results[0]), _real(_divided(tensors[0].whole, divisor)), _SUM, self._group)
            return
        table, columns = self._table(tensors)
        for tensor, column in zip(tensors, columns):
            for whole, cells in _matching(tensor.whole, column):
                torch.div(whole, divisor, out=cells)
        reduce_scatter_single(_real(table[self.me]), _real(table.view(-1)), _SUM, self._group)
        for result, column in zip(results, columns):
            result.copy_(column[self.me, : len(result)])

    def all_reduce(self, tensors: Sequence[Tensor], divisor: int) -> Job:
        yield ()
        flat = _joined(tensors, fill=True)
        dist.all_reduce(_divided(flat, divisor), _SUM, self._group)
        _share_out(flat, tensors)

    def extreme(self, tensor: Tensor, largest: bool) -> Job:
        yield ()
        dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.MIN, self._group)

    def _by_owner(self, tensors: Sequence[FlatBuffer]) -> list[tuple[int, list[Tensor]]]:
        parts: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            for member, span in enumerate(tensor.spans):
                if span.stop > span.start:
                    parts.setdefault(member, []).append(tensor.part(member))
        return sorted(parts.items())

    def _is_even(self, tensor: FlatBuffer) -> bool:
        return tensor.spans[0].stop * len(self.ranks) == len(tensor.whole)

    def _table(self, tensors: Sequence[FlatBuffer]) -> tuple[Tensor, Sequence[Tensor]]:
        """A buffer with a row for each member, and each tensor's columns in it. Short spans leave padding."""
        widths = [tensor.spans[0].stop for tensor in tensors]
        padding = -sum(widths) % max(1, _ALIGNMENT_BYTES // tensors[0].whole.itemsize)
        table = tensors[0].whole.new_empty(len(self.ranks), sum(widths) + padding)
        return table, table.split([*widths, padding], dim=1)[:-1]


def _divided(terms: Tensor, divisor: int) -> Tensor:
    """Divide in place. Doing so before the sum keeps float16 from overflowing."""
    return terms if divisor == 1 else terms.div_(divisor)


def _bytes(flat: Tensor) -> Tensor:
    """View a flat tensor as bytes. NCCL lacks int16, among others, and what is only moved needs no type."""
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride


def _real(flat: Tensor) -> Tensor:
    """View a flat complex tensor as real numbers, since NCCL has no complex types."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _matching(whole: Tensor, column: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The same elements as views of a flat tensor and of its columns: the full rows, and the one that is not."""
    width = column.shape[1]
    full, rest = divmod(len(whole), width) if width else (0, 0)
    pairs = [(whole[: full * width].view(full, width), column[:full])]
    return [*pairs, (whole[full * width :], column[full, :rest])] if rest else pairs


def _joined(parts: Sequence[Tensor], fill: bool) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if fill else parts[0].new_empty(sum(map(len, parts)))


def _share_out(flat: Tensor, parts: Sequence[Tensor]) -> None:
    if len(parts) > 1 or parts[0].data_ptr() != flat.data_ptr():
        foreach_copy_(list(parts), list(flat.split(list(map(len, parts)))))
