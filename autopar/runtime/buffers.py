"""Makes the model's buffers follow rank 0's when DDP's do.

That is before the first forward, and before each one that follows a forward with gradients outside `no_sync`.

Below `zero=3` one rank may evaluate alone, so an evaluation cannot wait for rank 0. If forward writes buffers, rank 0
therefore sends its values ahead, after each training forward, and the others put them in place when they are due.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable, Mapping, Sequence
from enum import IntFlag, auto
from typing import Any

import torch
from torch import Tensor

from ..capture.checksums import checksums
from ..capture.state import Slot
from ..errors import UsageError
from ..ir import Value
from ..ir.values import Key
from .comm_context import CommContext
from .streams import DeviceStreams


class _AnyRank(IntFlag):
    """What holds for at least one rank before a forward. Above these come two sets of buffers; see `flags`."""

    DUE = auto()
    EDITED = auto()
    EDITED_ON_HOST = auto()
    WRITES = auto()
    DID_NOT_ASSUME = auto()


class Buffers:
    """Tracks when rank 0's buffers are due on the other ranks, and puts them in place."""

    def __init__(
        self,
        values: Mapping[str, Value],
        slots: Mapping[str, Slot],
        comm_context: CommContext,
        broadcast: Callable[[dict[Key, Any]], object],
    ) -> None:
        """`broadcast` fills the tensors that it is given with rank 0's."""
        self._values = list(values.values()) if comm_context.mesh.world_size > 1 else []
        self._slots, self._comm_context, self._broadcast = (
            [slots[v.name] for v in self._values],
            comm_context,
            broadcast,
        )
        self._due = True
        self._written = False  # by some rank's forward, at any time so far
        self._settled: list[int | None] | None = None  # a digest, from when rank 0 last sent its values
        self._ahead: list[tuple[int, Tensor, Tensor]] | None = None  # a buffer's index, own value, and rank 0's
        self._assumed: Tensor | None = None  # a checksum of what a forward took for rank 0's values

    def __bool__(self) -> bool:
        return bool(self._values)

    def flags(self, writes: bool = False) -> int:
        """This rank's part of the header before a forward. `writes` says that the forward may write a buffer."""
        if not self._values:
            return 0
        digest = self._digest()
        flags = _AnyRank.DUE * self._due | _AnyRank.WRITES * writes | _AnyRank.DID_NOT_ASSUME * (self._assumed is None)
        flags |= _AnyRank.EDITED_ON_HOST * (digest != self._settled)
        flags |= _AnyRank.EDITED * (digest != self._settled or None in digest)
        on_host = sum(1 << index for index, crc in enumerate(digest) if crc is not None)
        return int(flags) | (on_host << len(digest) | self._reshaped()) << len(_AnyRank)

    def _left_out(self, flags: int) -> tuple[int, int]:
        """The buffers that are reshaped, and those that need not travel. Sending the host's would stall a device."""
        on_host, reshaped = divmod(flags >> len(_AnyRank), 1 << len(self._values))
        return reshaped, reshaped | (0 if flags & _AnyRank.EDITED_ON_HOST else on_host)

    def follow(self, flags: int) -> bool:
        """Collective: take rank 0's values if they are due. Returns whether the ranks' buffers are now equal.

        `flags` is the OR of all ranks' `flags()`.
        """
        if not self._values:
            return True
        reshaped, left_out = self._left_out(flags)
        self._written |= bool(flags & _AnyRank.WRITES)
        self.verify(flags)
        if not flags & _AnyRank.DUE:
            return not (flags & _AnyRank.EDITED or reshaped)
        for index, _, theirs in self._ahead or ():
            if (left_out & ~reshaped) >> index & 1:
                _write(self._slots[index].get(), theirs)
        if flags & _AnyRank.EDITED:
            self.sync(left_out)
        elif self._ahead is not None:
            self._ahead, self._settled = None, self._digest()
        return not reshaped

    def sync(self, left_out: int = 0) -> None:
        """Collective: take rank 0's values now."""
        tensors, device = self._tensors(left_out), self._comm_context.device
        wire = [
            t.data if t is not None and t.is_contiguous() and t.device == device and not t.is_inference() else None
            for t in tensors
        ]
        for tensor, direct, received in zip(tensors, wire, self._receive(tensors, wire)):
            if tensor is not None and direct is None:
                _write(tensor, received)
        self._ahead, self._settled = None, self._digest()

    @property
    def is_due(self) -> bool:
        return self._due

    def take_from(self, source: int) -> None:
        """Collective: take this rank's values now, in place of rank 0's."""
        if not self._values:
            return
        reshaped = self._comm_context.control.check_equal("the sync of buffers", flags=self._reshaped()).result()
        for tensor in self._tensors(reshaped):
            if tensor is not None:
                self._comm_context.broadcast(tensor.data, source, "the sync of buffers")
        self._ahead = self._settled = None

    def follow_alone(self) -> None:
        """Put in place the values that rank 0 sent ahead, before a forward that no other rank need make.

        A buffer that the script has edited since stays as it is.
        """
        if not (self._values and self._due):
            return
        tensors = self._tensors(self._reshaped())
        for index, own, theirs in self._ahead or ():
            if (tensor := tensors[index]) is not None:
                now = tensor.detach().to(own.device)
                _write(tensor, torch.where((_bytes(now) == _bytes(own)).all(), theirs, now))
        if self._ahead is not None:
            self._ahead = self._settled = None
        total = torch.full((), sum(filter(None, self._digest())), device=self._comm_context.device)
        for tensor in tensors:
            if tensor is not None and not self._is_on_host(tensor):
                total += checksums([tensor])[0]
        self._assumed = total.double()

    def verify(self, flags: int) -> None:
        """Collective: if every rank went by `follow_alone`, refuse to go on unless all arrived at rank 0's values."""
        assumed, self._assumed = self._assumed, None
        if assumed is not None and not flags & _AnyRank.DID_NOT_ASSUME:
            sums = self._comm_context.from_each(assumed, "the comparison of buffers")
            self._comm_context.streams.read_later(sums, _check)

    def after_forward(self, syncs: bool, sends_ahead: bool = False) -> None:
        """Note whether rank 0's values are due before the next forward, and send them ahead if asked to and needed.

        `syncs` is true of a forward with gradients, outside `no_sync`. Collective if it `sends_ahead`.
        """
        self._due = syncs
        if not (syncs and sends_ahead and self._written):
            return
        flags = self._comm_context.control.check_equal("the sync of buffers", flags=self.flags()).result()
        if flags & _AnyRank.EDITED:
            tensors = self._tensors(self._left_out(flags)[1])
            received = self._receive(tensors, [None] * len(tensors))
            self._settled = self._digest()
            self._ahead = [
                (index, tensor.detach().to(theirs.device, copy=True), theirs)
                for index, (tensor, theirs) in enumerate(zip(tensors, received))
                if tensor is not None and self._comm_context.rank
            ]

    def _receive(self, tensors: Sequence[Tensor | None], into: Sequence[Tensor | None]) -> list[Tensor]:
        """Broadcast rank 0's values and return them, in new memory where `into` gives none."""
        device, wire = self._comm_context.device, []
        with torch.inference_mode(False):
            for value, tensor, target in zip(self._values, tensors, into):
                if tensor is None:
                    target = torch.zeros(value.shape, dtype=value.dtype, device=device)
                elif target is None:
                    target = tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)
                wire.append(target)
        self._broadcast({value.key: tensor for value, tensor in zip(self._values, wire)})
        return wire

    def _tensors(self, left_out: int) -> list[Tensor | None]:
        return [None if left_out >> index & 1 else slot.get() for index, slot in enumerate(self._slots)]

    def _reshaped(self) -> int:
        """A bit for each buffer that now has another type, as a cache may. Those stay each rank's own."""
        return sum(
            1 << index
            for index, (slot, value) in enumerate(zip(self._slots, self._values))
            if not isinstance(tensor := slot.get(), Tensor)
            or (tensor.shape, tensor.dtype) != (value.shape, value.dtype)
        )

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.device != self._comm_context.device or not isinstance(self._comm_context.streams, DeviceStreams)

    def _digest(self) -> list[int | None]:
        """A checksum of each buffer, or None for one that could not be read without waiting for the device.

        Only a buffer's values show an edit through `.data`.
        """
        tensors = [slot.get() for slot in self._slots]
        return [(_crc(t) if self._is_on_host(t) else None) if isinstance(t, Tensor) else 0 for t in tensors]


def _write(buffer: Tensor, values: Tensor) -> None:
    with torch.inference_mode(buffer.is_inference()):
        buffer.data.copy_(values)  # `.data`, as a graph that awaits its backward may have saved it


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _crc(tensor: Tensor) -> int:
    dense = tensor.detach().cpu().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.numel() else 0


def _check(sums: Sequence[float]) -> None:
    for rank, checksum in enumerate(sums):
        if checksum != sums[0]:
            raise UsageError(
                f"Rank {rank} evaluated with other buffers than rank 0's, which DDP would have sent it first: the "
                f"script edited a buffer on some ranks only. An evaluation waits for no other rank below zero=3, so "
                f"make that edit on every rank, or before a training call."
            )
