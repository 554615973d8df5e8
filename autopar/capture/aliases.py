"""Finds operands that share memory. A graph takes them as unrelated, and would miss a write through one of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.values import Key, Size, Sizes, evaluate, size_of
from ..torch_compat.tracing import outside_tracing
from .ties import overlap


def address_of(tensor: Any) -> int | None:
    """Where a plain tensor's storage starts. None if it has no elements, no memory, or a class or layout of its own."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.numel():
        return tensor.untyped_storage().data_ptr() or None
    return None


def written_alias(operands: Mapping[Key, Any], written: Collection[Key]) -> tuple[Key, Key] | None:
    """An operand among `written`, and another that overlaps it, if there is such a pair."""
    by_storage: dict[int, list[Key]] = {}
    for key, tensor in operands.items():
        if address := address_of(tensor):
            by_storage.setdefault(address, []).append(key)
    for keys in (keys for keys in by_storage.values() if len(keys) > 1):
        for first in filter(written.__contains__, keys):
            for second in keys:
                if second != first and _overlap(operands[first], operands[second]):
                    return first, second
    return None


class StorageView(NamedTuple):
    """Where a traced tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    @staticmethod
    def of(fake: Tensor) -> StorageView:
        """The view that a fake tensor has of its storage."""
        shape, strides = tuple(map(size_of, fake.shape)), tuple(map(size_of, fake.stride()))
        return StorageView(fake.dtype, shape, strides, size_of(fake.storage_offset()))

    def overlaps(self, other: StorageView, sizes: Sizes) -> bool:
        """Whether two views of one storage have a byte in common at these sizes."""
        with outside_tracing():
            storage = torch.UntypedStorage(device="cpu")
            return overlap(self._within(storage, sizes), other._within(storage, sizes))

    def _within(self, storage: torch.UntypedStorage, sizes: Sizes) -> Tensor:
        shape, strides = ([evaluate(size, sizes) for size in numbers] for numbers in (self.shape, self.strides))
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(
            storage, evaluate(self.offset, sizes), shape, strides
        )


def _overlap(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
