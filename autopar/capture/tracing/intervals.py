"""Evaluates a boolean mask as one interval of shown columns for each row, in time that grows with its length.

That covers comparisons of a row's number with sorted numbers of the columns, and conjunctions of those: causal masks,
sliding windows and documents.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.aten import aten

#: For each comparison, the same with its operands swapped.
_SWAPPED = {
    aten.le.Tensor: aten.ge.Tensor,
    aten.lt.Tensor: aten.gt.Tensor,
    aten.ge.Tensor: aten.le.Tensor,
    aten.gt.Tensor: aten.lt.Tensor,
    aten.eq.Tensor: aten.eq.Tensor,
}
_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)


class Intervals(NamedTuple):
    """For each row, the first column that it shows, and the one after the last. One entry may stand for all rows."""

    first: Tensor
    end: Tensor

    def are(self, first: int, end: Tensor | int) -> bool:
        return bool(((self.first == first) & (self.end == end)).all())


def as_intervals(value: Any, columns: int) -> Intervals | None:
    """Return a value as intervals, if it is those, or a boolean for each row."""
    if isinstance(value, Intervals):
        return value
    if not _is_of_rows(value) or value.dtype is not torch.bool:
        return None
    end = value.flatten() * columns
    return Intervals(torch.zeros_like(end), end)


def apply(target: Any, operands: Any, columns: int) -> Intervals | None:
    """Return what an op gives, or None if intervals cannot say."""
    if target in _CONJUNCTIONS:
        one, other = (as_intervals(operand, columns) for operand in operands)
        if one is None or other is None:
            return None
        return Intervals(one.first.maximum(other.first), one.end.minimum(other.end))
    if target not in _SWAPPED or not all(getattr(each, "dtype", None) is torch.int64 for each in operands):
        return None
    keys, queries = operands
    if not _is_of_rows(queries):
        target, keys, queries = _SWAPPED[target], queries, keys
    if not (_is_of_rows(queries) and keys.shape[-1:] == (columns,) and keys.numel() == columns):
        return None
    keys, queries = keys.flatten().contiguous(), queries.flatten().contiguous()
    if (keys[1:] < keys[:-1]).any():
        return None
    below, up_to = torch.searchsorted(keys, queries), torch.searchsorted(keys, queries, right=True)
    start, stop = torch.zeros_like(below), torch.full_like(below, columns)
    return {
        aten.le.Tensor: Intervals(start, up_to),
        aten.lt.Tensor: Intervals(start, below),
        aten.ge.Tensor: Intervals(below, stop),
        aten.gt.Tensor: Intervals(up_to, stop),
        aten.eq.Tensor: Intervals(below, up_to),
    }[target]


def _is_of_rows(value: Any) -> bool:
    """Whether a value is a tensor that varies with nothing but the row."""
    return isinstance(value, Tensor) and (value.numel() == 1 or value.shape[-2:] == (value.numel(), 1))
