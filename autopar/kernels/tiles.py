"""Covers what a mask shows with tiles, of which as many as possible need no mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from .recipes import MaskRecipe

ALL_ROWS = slice(None)


class Limits(NamedTuple):
    """The sizes of tiles on one kind of device."""

    fewest_queries: int  # for which a call of their own pays
    masked_queries: int  # the most in a tile with a mask. It has all keys that any of them sees
    masked_elements: int  # and the most elements of a mask that exist at once


HOST_LIMITS, DEVICE_LIMITS = Limits(64, 256, 2**22), Limits(256, 2048, 2**27)


def limits_on(device: torch.device) -> Limits:
    return HOST_LIMITS if device.type == "cpu" else DEVICE_LIMITS


class Shown(Enum):
    """Which of a tile's keys its queries see."""

    ALL = auto()
    CAUSAL = auto()  # the tile is square
    MASKED = (
        auto()
    )  # the queries lie in no other tile, so that the kernel treats one that sees nothing as it always does


class Tile(NamedTuple):
    """Some rows of the batch, and positions of queries and of keys."""

    rows: slice
    queries: range
    keys: range
    shown: Shown


def find_spans(mask: MaskRecipe, pieces: Sequence[range], keys: int, device: torch.device) -> Tensor:
    """Return on the host, for each row and query: its first key, the end of its keys, and whether it sees all between.

    If the mask has tensors, that waits for the device.
    """
    if not mask.tensors:
        positions = torch.cat([torch.arange(piece.start, piece.stop, device="cpu") for piece in pieces])
        ends = (positions + 1).clamp(max=keys) if mask.is_causal else torch.full_like(positions, keys)
        return torch.stack([torch.zeros_like(ends), ends, torch.ones_like(ends)], dim=-1)[None]
    step = max(1, limits_on(device).masked_elements // (math.prod(mask.copies) * keys))
    runs = [piece[first : first + step] for piece in pieces for first in range(0, len(piece), step)]
    found = [_spans_of(mask.tile(ALL_ROWS, queries, range(keys), device)) for queries in runs]
    return (
        torch.cat(found, dim=1).cpu() if found else torch.empty(mask.copies[0], 0, 3, dtype=torch.int64, device="cpu")
    )


def _spans_of(tile: Tensor) -> Tensor:
    shown = plain = tile
    if tile.dtype is not torch.bool:
        # The lowest finite number hides a key only beside a higher one. Else the query attends to all alike.
        lowest = torch.finfo(tile.dtype).min
        shown, plain = ~(tile <= torch.where(tile.amax(-1, keepdim=True) > lowest / 2, lowest, -math.inf)), tile == 0
    marks, count = shown.any(1).view(torch.uint8), plain.all(1).sum(-1)
    sees, first = marks.max(-1)  # of equal values, the first counts
    end = (marks.shape[-1] - marks.flip(-1).argmax(-1)) * sees
    return torch.stack([first * sees, end, end - first * sees == count], dim=-1)


def tiles_of(spans: Tensor, piece: range, copies: tuple[int, int], limits: Limits) -> Iterator[Tile]:
    """Yield the tiles of a run of queries with these spans. A query that sees no key may lie in none."""
    if not piece:
        return
    if (spans == spans[:1]).all():
        yield from _tiles_of_rows(spans[:1], ALL_ROWS, piece, math.prod(copies), limits)
    elif len(piece) <= 2 * limits.fewest_queries:
        yield from _masked(spans, ALL_ROWS, piece, math.prod(copies), limits)
    else:
        for row in range(len(spans)):
            yield from _tiles_of_rows(spans[row : row + 1], slice(row, row + 1), piece, copies[1], limits)


def _tiles_of_rows(spans: Tensor, rows: slice, piece: range, copies: int, limits: Limits) -> Iterator[Tile]:
    done = 0
    for start, stop, growth in _regular_runs(spans[0], min(limits.fewest_queries, len(piece))):
        start = max(start, done)  # two runs may share a query
        yield from _masked(spans[:, done:start], rows, piece[done:start], copies, limits)
        first, end, _ = spans[0, start].tolist()
        if end - growth > first:
            yield Tile(rows, piece[start:stop], range(first, end - growth), Shown.ALL)
        if growth:
            yield Tile(rows, piece[start:stop], range(end - 1, end - 1 + stop - start), Shown.CAUSAL)
        done = stop
    yield from _masked(spans[:, done:], rows, piece[done:], copies, limits)


def _regular_runs(spans: Tensor, shortest: int) -> Iterator[tuple[int, int, int]]:
    """Yield where each run of queries starts and stops that see the same keys, or one more each, and that number."""
    first, end, is_plain = spans.unbind(-1)
    if len(spans) == 1:
        yield from [(0, 1, 0)] * int(is_plain)
        return
    growth = end.diff()
    is_regular = (first.diff() == 0) & (is_plain[1:] + is_plain[:-1] == 2)
    is_regular &= (growth == 0) | ((growth == 1) & (end > first)[:-1])
    kinds, steps = torch.unique_consecutive(growth.where(is_regular, -1), return_counts=True)
    stops = steps.cumsum(0) + 1
    runs = torch.stack([stops - steps - 1, stops, kinds], dim=-1)
    yield from map(tuple, runs[(kinds >= 0) & (steps + 1 >= shortest)].tolist())


def _masked(spans: Tensor, rows: slice, queries: range, copies: int, limits: Limits) -> Iterator[Tile]:
    def keys_of(start: int, stop: int) -> range:
        first, end, _ = spans[:, start:stop].unbind(-1)
        seeing = first[end > first]
        return range(int(seeing.min()), int(end.max())) if len(seeing) else range(0)

    start = 0
    while start < len(queries):
        most = len(keys_of(start, start + limits.masked_queries))
        stop = start + min(limits.masked_queries, max(1, limits.masked_elements // max(1, copies * most)))
        if keys := keys_of(start, stop):
            yield Tile(rows, queries[start:stop], keys, Shown.MASKED)
        start = stop


def part_by_owner(tile: Tile, own: Sequence[range]) -> Iterator[tuple[Tile, bool]]:
    """Cut a tile where a member's own keys start and end, if it can be cut. Yield whether each part has only those."""
    keys = tile.keys
    inside = {end for piece in own if piece for end in (piece.start, piece.stop) if keys.start < end < keys.stop}
    for start, stop in itertools.pairwise([keys.start, *sorted(inside if tile.shown is Shown.ALL else ()), keys.stop]):
        yield tile._replace(keys=range(start, stop)), any(piece.start <= start and stop <= piece.stop for piece in own)
