"""Packs a bucket's small tensors into one, so that a collective's work for each tensor is done once for them all."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch_compat.operators import chunk_cat, foreach_copy_, views_like


class Table:
    """The form in which small tensors travel: flat, with a row for each member, which holds its part of each tensor.

    `places` are those tensors' positions in their bucket. The methods take lists of all the bucket's tensors.
    """

    def __init__(self, places: Sequence[int], shapes: Sequence[Sequence[int]], members: int) -> None:
        self.places, self._members = places, members
        self._widths = [math.prod(shapes[place]) // members for place in places]
        self.shape = (members, sum(self._widths))

    def _own(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[place] for place in self.places]

    def of_wholes(self, wholes: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Return a new table of these contiguous tensors."""
        table = wholes[0].new_empty(self.shape, dtype=dtype)
        chunk_cat(self._own(wholes), 0, self._members, out=table)
        return table.view(-1)

    def to_wholes(self, table: Tensor, wholes: Sequence[Tensor]) -> None:
        targets = [whole.view(self._members, -1) for whole in self._own(wholes)]
        torch.split_with_sizes_copy(table.view(self.shape).to(targets[0].dtype), self._widths, dim=1, out=targets)

    def fill_row(self, row: Tensor, parts: Sequence[Tensor]) -> None:
        own = self._own(parts)
        foreach_copy_(views_like(row, own), own)

    def empty_row(self, row: Tensor, parts: Sequence[Tensor]) -> None:
        own = self._own(parts)
        foreach_copy_(own, views_like(row, own))
