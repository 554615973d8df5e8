"""Copies saved activations to host memory and back, by the memory that they view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.ops import COMPUTE, TO_DEVICE, TO_HOST
from ..torch_compat.tensors import storage_id
from .collectives import Transfer
from .comm_context import CommContext


class Stashed(NamedTuple):
    """A tensor that waits on the host. Others may view the same `memory`."""

    memory: Tensor  # bytes
    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    @staticmethod
    def of(tensor: Any, to_host: Callable[[Tensor], Tensor]) -> Stashed:
        """`to_host` is given the bytes of the memory that the tensor views."""
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        return Stashed(to_host(memory), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def within(self, memory: Tensor) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=memory.device)
        return blank.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)


def stash(comm_context: CommContext, stream: str, tensors: Sequence[Any]) -> Transfer:
    """Start copying tensors to the host. What is no plain tensor of the device stays as it is."""
    pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(memory: Tensor) -> Tensor:
        if (key := storage_id(memory)) not in pairs:
            pairs[key] = comm_context.pinned(memory.shape, torch.uint8), memory
        return pairs[key][0]

    results = [Stashed.of(each, to_host) if is_stashable(each, comm_context.device) else each for each in tensors]
    return _launch(comm_context, stream, TO_HOST, list(pairs.values()), results)


def unstash(comm_context: CommContext, stream: str, values: Sequence[Any]) -> Transfer:
    """Start copying back what `stash` has made."""
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    results = list(values)
    for position, value in enumerate(values):
        if isinstance(value, Stashed):
            if (key := id(value.memory)) not in pairs:
                pairs[key] = (
                    torch.empty(value.memory.shape, dtype=torch.uint8, device=comm_context.device),
                    value.memory,
                )
            results[position] = value.within(pairs[key][0])
    return _launch(comm_context, stream, TO_DEVICE, list(pairs.values()), results)


def is_stashable(tensor: Any, device: torch.device) -> bool:
    """Whether this is a tensor of the device that its bytes and its geometry describe."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.device == device


def _launch(
    comm_context: CommContext, stream: str, direction: str, pairs: list[tuple[Tensor, Tensor]], results: list[Any]
) -> Transfer:
    doing = f"{direction} of activations"
    event = comm_context.launch_copies(stream, direction, pairs, doing)
    transfer = Transfer(results, comm_context, event, doing, pairs)
    if stream == COMPUTE:
        transfer.wait()
    return transfer
