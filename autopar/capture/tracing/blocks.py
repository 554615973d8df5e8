"""Finds the blocks of an attention mask: runs of queries that see one run of keys, wholly or causally."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

#: A mask is read in runs of rows, of about this many elements.
_ELEMENTS_AT_ONCE = 2**22


class MaskBlock(NamedTuple):
    """Attention that needs no mask. A causal block is square."""

    first_row: int  # of the batch
    end_row: int
    first_query: int
    end_query: int
    first_key: int
    end_key: int
    is_causal: bool

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.end_row)

    @property
    def queries(self) -> slice:
        return slice(self.first_query, self.end_query)

    @property
    def keys(self) -> slice:
        return slice(self.first_key, self.end_key)


def find_blocks(mask: Tensor, most: int) -> list[MaskBlock] | None:
    """Return the blocks of a boolean mask of [rows, queries, keys]. A query that sees no key lies in none.

    Returns None if some query's keys have a gap, or if there are more than `most` blocks. It waits for the device.
    """
    first, end, count = _spans(mask).cpu()
    if not torch.equal(end - first, count):
        return None
    blocks: list[MaskBlock] = []
    spans = zip(first.tolist(), end.tolist())
    for (firsts, ends), alike in itertools.groupby(enumerate(spans), lambda row: row[1]):
        rows = [row for row, _ in alike]
        blocks += (MaskBlock(rows[0], rows[-1] + 1, *each) for each in _blocks_of_row(firsts, ends))
        if len(blocks) > most:
            return None
    return blocks


def _spans(mask: Tensor) -> Tensor:
    """For each query: its first key, the end of its keys, and their number. All are 0 if it has none."""
    rows, _, keys = mask.shape
    found = []
    for some in mask.split(max(1, _ELEMENTS_AT_ONCE // (rows * keys)), dim=1):
        shown = some.view(torch.uint8)
        count = shown.sum(-1, dtype=torch.int32)
        first, end = shown.argmax(-1), keys - shown.flip(-1).argmax(-1)  # of equal values, the first counts
        found.append(torch.stack([first, end, count]) * (count > 0))
    return torch.cat(found, dim=-1)


def _blocks_of_row(firsts: list[int], ends: list[int]) -> list[tuple[int, int, int, int, bool]]:
    blocks, start, length = [], 0, len(firsts)
    while start < length:
        first, end, stop = firsts[start], ends[start], start + 1
        is_causal = end == first + 1 and stop < length and (firsts[stop], ends[stop]) == (first, end + 1)
        while stop < length and (firsts[stop], ends[stop]) == (first, end + (stop - start) * is_causal):
            stop += 1
        if end > first:
            blocks.append((start, stop, first, ends[stop - 1], is_causal))
        start = stop
    return blocks
