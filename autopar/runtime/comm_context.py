"""This rank's connections to the others, and the blocking operations that run outside a graph."""

from __future__ import annotations

import functools
import itertools
import math
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Literal

import torch
from torch import Tensor

from ..distributed.control.plane import ControlPlane
from ..distributed.transport.channel import Channel, FlatBuffer, Job, Transport
from ..distributed.transport.gloo import GlooTransport
from ..distributed.transport.nccl import NcclTransport, groups_in_use
from ..ir import Axis, Mesh, Shard
from ..ir.ops import COMPUTE, TO_DEVICE
from ..ir.placement import Layout
from .edits import digest_flags, verify_digests
from .host import interrupt_less, keep_freed_memory
from .recorder import Recorder, TransferInfo
from .sharded.ledger import Ledger
from .sharded.recent import RecentGathers
from .streams import DeviceStreams, HostStreams, Streams

#: A stream, an axis, and the members of each group along it that use the stream; None for all.
StreamUse = tuple[str, Axis, tuple[int, ...] | None]


class CommContext:
    """This rank's transport, streams and control plane. Making it is collective.

    It is also the `ShardGroup` of sharded tensors, which therefore keep it alive.
    """

    def __init__(self, mesh: Mesh, device: torch.device, control: ControlPlane, timeout: float) -> None:
        self.mesh, self.device, self.control = mesh, device, control
        self.rank = control.members.rank
        size = mesh.stride(Axis.REPLICA)
        self._replicas = [tuple(range(first, first + size)) for first in range(0, mesh.world_size, size)]
        #: The ranks that hold one copy of the model between them.
        self.ranks = self._replicas[self.rank // size]
        self._prepared: set[StreamUse] = set()
        self._copies: dict[str, Any] = {}  # the event of the latest that was noted, by its stream
        self.recorder = Recorder()
        self.ledger = Ledger(device, is_shared=size > 1)
        self.recent = RecentGathers()
        control.waiting = functools.partial(self.recorder.span, "wait for the header of")
        self.streams: Streams
        self.transport: Transport
        name = control.all_gather_object("compile", secrets.token_hex(8), [0])[0]
        if device.type == "cpu":
            self.transport = GlooTransport(control.members, name)
            self.streams = HostStreams(control)
            keep_freed_memory()
        else:
            torch.accelerator.set_device_index(device)  # NCCL, and the replay of dropout, use the current device
            self.transport = NcclTransport(device, timeout, control.members, name)
            self.streams = DeviceStreams(device, control)
        control.on_fault(self.transport.abort)
        if mesh.world_size > 1:
            if isinstance(self.transport, NcclTransport):
                in_use = {name for names in control.all_gather_object("compile", groups_in_use()) for name in names}
                self._connect(functools.partial(self.transport.destroy_dropped, in_use))
            self._connect(lambda: self.transport.prepare(COMPUTE, [range(mesh.world_size)]))
            self._connect(lambda: self.transport.prepare(COMPUTE, self._replicas))

    def connect(self, uses: Iterable[StreamUse]) -> None:
        """Set up streams for their groups. Collective, if any is not set up yet."""
        for stream, axis, members in uses:
            if (stream, axis, members) not in self._prepared:
                self._prepared.add((stream, axis, members))
                groups = dict.fromkeys(self.group(axis, members, rank) for rank in range(self.mesh.world_size))
                self._connect(functools.partial(self.transport.prepare, stream, list(groups)))

    def _connect(self, connect: Callable[[], None]) -> None:
        """Run `connect` on a thread, so that the control plane can end the wait for a rank that never comes."""
        done: Future[None] = Future()

        def work() -> None:
            try:
                if self.device.type == "cpu":
                    interrupt_less()  # gloo's threads inherit it from this one
                else:
                    torch.accelerator.set_device_index(self.device)
                connect()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=work, name="autopar-connect", daemon=True).start()
        self.control.wait(done, "connect")

    def group(self, axis: Axis, members: Sequence[int] | None = None, rank: int | None = None) -> tuple[int, ...]:
        ranks = self.mesh.group(self.rank if rank is None else rank, axis)
        return ranks if members is None else tuple(ranks[member] for member in members)

    def launch(self, stream: str, job: Job, doing: str, traffic: TransferInfo, after: Any = None) -> Any:
        """Start a transfer, and return the event to `wait` for. On an accelerator it may come `after` such an event."""
        with self.recorder.span("start", doing):
            timer = self.recorder.timer(doing, stream, traffic)
            if isinstance(self.streams, DeviceStreams):
                return self.streams.launch(stream, job, timer, after)
            return self.streams.launch(stream, job, timer)

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """New host memory, which the device can read and write while the host goes on."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def launch_copies(
        self, stream: str, direction: str, pairs: Sequence[tuple[Tensor, Tensor]], doing: str, after: Any = None
    ) -> Any:
        """Start copying each pair's second tensor into its first, between the host and the device.

        Unless `stream` is that of computation, they run on the one of their `direction`. The device converts dtypes.
        """

        def job() -> Job:
            yield ()
            for target, source in pairs:
                if source.dtype != target.dtype:
                    source = (
                        source.to(self.device, non_blocking=True) if direction == TO_DEVICE else source.to(target.dtype)
                    )
                target.copy_(source, non_blocking=True)

        nbytes = sum((source if direction == TO_DEVICE else target).nbytes for target, source in pairs)
        traffic = TransferInfo(direction, nbytes, (self.rank,))
        return self.launch(COMPUTE if stream == COMPUTE else direction, job(), doing, traffic, after)

    def note_copy(self, stream: str, event: Any) -> None:
        """Note a copy from or into parts that the host will compute on."""
        self._copies[stream] = event.done

    def finish_copies(self) -> None:
        """Make the host wait for the copies that were noted."""
        while self._copies:
            self._copies.popitem()[1].synchronize()

    def wait(self, event: Any, doing: str) -> None:
        with self.recorder.span("wait for", doing):
            self.streams.wait(event, doing)

    def _run(self, doing: str, traffic: TransferInfo, operation: Callable[[Channel], Job], subject: int) -> None:
        if len(traffic.ranks) > 1:
            # The script decides when these happen. One that a rank makes alone must not meet another transfer.
            flags = digest_flags(self.ledger.digest + subject)
            verify_digests(self.control.check_equal(doing, {"its size in bytes": traffic.nbytes}, flags).result())
            with torch.no_grad():
                job = operation(self.transport.channel(COMPUTE, traffic.ranks))
                self.wait(self.launch(COMPUTE, job, doing, traffic), doing)

    def _in_place(
        self,
        doing: str,
        kind: str,
        ranks: Sequence[int],
        tensor: Tensor,
        job: Callable[[Channel, Tensor], Job],
        subject: int = 0,
    ) -> None:
        # Another thread may not write to a tensor that was made in inference mode.
        with torch.inference_mode(False):
            usable = tensor.is_contiguous() and not tensor.is_inference() and tensor.device == self.device
            flat = tensor.detach().view(-1) if usable else tensor.detach().flatten().to(self.device, copy=True)
            self._run(doing, TransferInfo(kind, flat.nbytes, ranks), lambda channel: job(channel, flat), subject)
        if not usable:
            tensor.detach().copy_(flat.view(tensor.shape))

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max", "min"]) -> None:
        """Reduce a tensor in place over the ranks of this replica."""

        def job(channel: Channel, flat: Tensor) -> Job:
            return channel.all_reduce([flat], 1) if op == "sum" else channel.extreme(flat, op == "max")

        self._in_place("a reduction over sharded tensors (such as clipping)", "all_reduce", self.ranks, tensor, job)

    def gather(self, local: Tensor, layout: Layout) -> Tensor:
        if layout.split:
            return self._gather_boxes(local, layout)
        packed = local.new_empty(math.prod(layout.shape), device=self.device)
        packed[layout.elements(self.rank)] = layout.packed(local.detach())
        spans = [layout.elements(rank) if layout.is_primary(rank) else slice(0, 0) for rank in self.ranks]
        rows = not self.mesh.divides_model and isinstance(layout.placements.shard, Shard)

        def job(channel: Channel, flat: Tensor) -> Job:
            return channel.gather([FlatBuffer(flat, spans)], rows=rows)

        subject = self.ledger.identify(layout, local)
        self._in_place("a gather of a sharded tensor", "all_gather", self.ranks, packed, job, subject)
        return layout.unpacked(packed, layout.shape).contiguous().detach()  # the script may get it, and no view

    def _gather_boxes(self, local: Tensor, layout: Layout) -> Tensor:
        """Gather a tensor whose parts are no runs of its elements. They travel one after the other."""
        shapes = [layout.local_shape(rank) if layout.is_primary(rank) else (0,) for rank in self.ranks]
        ends = itertools.accumulate(map(math.prod, shapes), initial=0)
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        flat, whole = (local.new_empty(shape, device=self.device) for shape in (spans[-1].stop, layout.shape))
        if layout.is_primary(self.rank):
            flat[spans[self.ranks.index(self.rank)]] = local.detach().flatten()

        def job(channel: Channel, flat: Tensor) -> Job:
            return channel.gather([FlatBuffer(flat, spans)])

        self._in_place(
            "a gather of a sharded tensor", "all_gather", self.ranks, flat, job, self.ledger.identify(layout, local)
        )
        for rank, shape, span in zip(self.ranks, shapes, spans):
            if layout.is_primary(rank):
                layout.put(whole, rank, flat[span].view(shape))
        return whole

    def broadcast(self, tensor: Tensor, source: int = 0, doing: str = "compile") -> None:
        """Overwrite a tensor on all ranks with one rank's."""
        spans = [slice(0, tensor.numel() * (rank == source)) for rank in range(self.mesh.world_size)]
        self._in_place(
            doing, "broadcast", range(len(spans)), tensor, lambda to, flat: to.gather([FlatBuffer(flat, spans)])
        )

    def from_each(self, number: Tensor, doing: str) -> Tensor:
        """Gather one number from every rank, in the order of the ranks."""
        size = self.mesh.world_size
        table = torch.zeros(size, dtype=number.dtype, device=self.device)
        table[self.rank] = number
        self._in_place(doing, "all_reduce", range(size), table, lambda to, flat: to.all_reduce([flat], 1))
        return table

    def maximum(self, tensor: Tensor, doing: str) -> None:
        """Take the elementwise maximum over all ranks, in place."""
        ranks = range(self.mesh.world_size)
        self._in_place(doing, "all_reduce", ranks, tensor, lambda to, flat: to.extreme(flat, True))

    def average(self, tensor: Tensor, subject: int = 0) -> None:
        """Average a tensor in place over all ranks, which check that they have the same `subject`."""
        ranks = range(self.mesh.world_size)
        self._in_place(
            "backward", "all_reduce", ranks, tensor, lambda to, flat: to.all_reduce([flat], len(ranks)), subject
        )
