"""Finds operands that share memory. A graph takes them as unrelated, and would miss a write through one of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ir.values import Key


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


def _overlap(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
