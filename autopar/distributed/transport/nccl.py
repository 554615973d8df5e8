"""The transport for accelerators: the backend's own collectives, with those of a bucket grouped in one launch."""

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
    all_gather_grouped,
    all_reduce_grouped,
    describe_group,
    nccl_options,
    process_groups,
    reduce_scatter_grouped,
)
from ...torch_compat.operators import foreach_copy_, foreach_div_
from ..members import Members
from .channel import Channel, FlatBuffer, Job, Messages, Transport, drive
from .launch_order import warn_if_unordered

#: NCCL's fastest copies need each member's row to start at a multiple of this.
_ALIGNMENT_BYTES = 16
#: An owner's tensors up to this size are copied into one, which costs less than a call for each.
JOINED_BYTES = 256 * 1024
#: An abort can hang behind a kernel of the script's own, and must not hold back the error for ever.
_ABORT_SECONDS = 5
#: Averages are sums too: NCCL's own average cannot use NVLink SHARP.
_SUM = dist.ReduceOp.SUM
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)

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
            for member, places in self._by_owner(tensors):
                parts = [tensors[place].part(member) for place in places]
                flat = _joined(parts, fill=member == self.me)
                dist.broadcast(_bytes(flat), self._global_ranks[member], self._group)
                if member != self.me:
                    _share_out(flat, parts)
            return
        wholes = [tensor.whole for tensor in tensors if self._is_even(tensor) and tensor.whole.numel()]
        if uneven := [tensor for tensor in tensors if not self._is_even(tensor)]:
            table, columns = self._table(uneven)
            parts = [tensor.part(self.me) for tensor in uneven]
            foreach_copy_([column[self.me, : len(part)] for column, part in zip(columns, parts)], parts)
            wholes.append(table.view(-1))
        if wholes := [whole if whole.dtype in _FLOATS else _bytes(whole) for whole in wholes]:
            all_gather_grouped(wholes, list(map(self._own_row, wholes)), self._group)
        if uneven:
            foreach_copy_(*_matching(uneven, columns))

    def reduce(
        self, tensors: Sequence[FlatBuffer], results: Sequence[Tensor], divisor: int, *, rows: bool = False
    ) -> Job:
        yield ()
        if not rows:
            for member, places in self._by_owner(tensors):
                flat = _joined([tensors[place].part(member) for place in places], fill=True)
                _divide([flat], divisor)
                dist.reduce(_real(flat), self._global_ranks[member], _SUM, self._group)
                if member == self.me:
                    _share_out(flat, [results[place] for place in places])
            return
        if tensors[0].whole.dtype is torch.float16:  # its sum could overflow
            _divide([tensor.whole for tensor in tensors], divisor)
            divisor = 1
        wholes, sums = list[Tensor](), list[Tensor]()
        late = list[tuple[Tensor, Tensor]]()  # results, and where their sums arrive
        for tensor, result in zip(tensors, results):
            if self._is_even(tensor) and result.numel():
                wholes.append(tensor.whole)
                sums.append(result if result.dtype == tensor.whole.dtype else self._own_row(tensor.whole))
                if sums[-1] is not result:
                    late.append((result, sums[-1]))
        if uneven := [place for place, tensor in enumerate(tensors) if not self._is_even(tensor)]:
            table, columns = self._table([tensors[place] for place in uneven])
            terms, cells = _matching([tensors[place] for place in uneven], columns)
            foreach_copy_(cells, terms)
            wholes.append(table.view(-1))
            sums.append(table[self.me])
            late += ((results[p], column[self.me, : len(results[p])]) for p, column in zip(uneven, columns))
        if wholes:
            reduce_scatter_grouped(list(map(_real, sums)), list(map(_real, wholes)), self._group)
        if late:
            foreach_copy_([result for result, _ in late], [arrived for _, arrived in late])
        _divide(results, divisor)

    def all_reduce(self, tensors: Sequence[Tensor], divisor: int) -> Job:
        yield ()
        if filled := [_real(tensor) for tensor in tensors if tensor.numel()]:
            _divide(filled, divisor)
            all_reduce_grouped(filled, self._group)

    def extreme(self, tensor: Tensor, largest: bool) -> Job:
        yield ()
        dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.MIN, self._group)

    def _by_owner(self, tensors: Sequence[FlatBuffer]) -> list[tuple[int, list[int]]]:
        """Each call's root, and the positions of its tensors: one large one, or all the small ones of that member."""
        calls: dict[tuple[int, int], list[int]] = {}
        for place, tensor in enumerate(tensors):
            for member, span in enumerate(tensor.spans):
                if nbytes := (span.stop - span.start) * tensor.whole.itemsize:
                    calls.setdefault((member, place if nbytes > JOINED_BYTES else -1), []).append(place)
        return [(member, places) for (member, _), places in sorted(calls.items())]

    def _is_even(self, tensor: FlatBuffer) -> bool:
        return tensor.spans[0].stop * len(self.ranks) == tensor.whole.numel()

    def _own_row(self, whole: Tensor) -> Tensor:
        width = whole.numel() // len(self.ranks)
        return whole[self.me * width : (self.me + 1) * width]

    def _table(self, tensors: Sequence[FlatBuffer]) -> tuple[Tensor, Sequence[Tensor]]:
        """A buffer with a row for each member, and each tensor's columns in it. Short spans leave padding."""
        widths = [tensor.spans[0].stop for tensor in tensors]
        padding = -sum(widths) % max(1, _ALIGNMENT_BYTES // tensors[0].whole.itemsize)
        table = tensors[0].whole.new_empty(len(self.ranks), sum(widths) + padding)
        return table, table.split([*widths, padding], dim=1)[:-1]


def _divide(tensors: Sequence[Tensor], divisor: int) -> None:
    if divisor != 1:
        foreach_div_(list(tensors), divisor)


def _bytes(flat: Tensor) -> Tensor:
    """View a flat tensor as bytes. NCCL lacks int16, among others, and what is only moved needs no type."""
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride


def _real(flat: Tensor) -> Tensor:
    """View a flat complex tensor as real numbers, since NCCL has no complex types."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _matching(tensors: Sequence[FlatBuffer], columns: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The same elements as views of flat tensors and of their columns: the full rows, and the one that is not."""
    elements, cells = [], []
    for tensor, column in zip(tensors, columns):
        width = column.shape[1]
        full, rest = divmod(len(tensor.whole), width)
        elements.append(tensor.whole[: full * width].view(full, width))
        cells.append(column[:full])
        if rest:
            elements.append(tensor.whole[full * width :])
            cells.append(column[full, :rest])
    return elements, cells


def _joined(parts: Sequence[Tensor], fill: bool) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if fill else parts[0].new_empty(sum(map(len, parts)))


def _share_out(flat: Tensor, parts: Sequence[Tensor]) -> None:
    if len(parts) > 1 or parts[0].data_ptr() != flat.data_ptr():
        foreach_copy_(list(parts), list(flat.split(list(map(len, parts)))))
