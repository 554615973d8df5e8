"""How a stored tensor is cut into cells, and which rank's file holds each."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.boxes import Box, volume
from .tensorfile import natural


class GridCell(NamedTuple):
    """One box of a grid. A rank's cells follow each other in its file, each in row-major order."""

    box: Box
    rank: int
    offset: int  # in elements


@dataclass(frozen=True)
class Grid:
    """Cuts of each dimension of a shape, and a rank for each cell between them, in row-major order."""

    cuts: tuple[tuple[int, ...], ...]  # each ascends from 0 to its dimension's size
    ranks: tuple[int, ...]  # counted from a tensor's first

    @staticmethod
    def chunked(shape: Sequence[int], dim: int, size: int) -> Grid:
        """Cut one dimension into runs of `size`, on consecutive ranks."""
        cuts = [(*range(0, each, size if index == dim else max(1, each)), each) for index, each in enumerate(shape)]
        return Grid(tuple(cuts), tuple(range(math.prod(len(edges) - 1 for edges in cuts))))

    @staticmethod
    def of_boxes(shape: Sequence[int], boxes: Mapping[Box, int]) -> Grid:
        """Make the grid whose cells are these boxes, given the rank of each. Empty ones do not count."""
        cells = {tuple(indices.start for indices in box): rank for box, rank in boxes.items() if volume(box)}
        cuts = [sorted({0, size, *(corner[dim] for corner in cells)}) for dim, size in enumerate(shape)]
        corners = itertools.product(*(edges[:-1] for edges in cuts))
        return Grid(tuple(map(tuple, cuts)), tuple(cells[corner] for corner in corners))

    @staticmethod
    def parse(entry: Mapping[str, Any]) -> Grid:
        cuts = tuple(tuple(map(natural, edges)) for edges in entry["cuts"])
        grid = Grid(cuts, tuple(map(natural, entry["ranks"])))
        if any(edges[0] != 0 or list(edges) != sorted(set(edges)) for edges in cuts):
            raise ValueError("a grid's cuts do not ascend from 0")
        if len(grid.ranks) != math.prod(len(edges) - 1 for edges in cuts):
            raise ValueError("a grid lacks a rank for each cell")
        return grid

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges[-1] for edges in self.cuts)

    @functools.cached_property
    def cells(self) -> dict[tuple[int, ...], GridCell]:
        """The cells, by their index along each dimension."""
        cells, filled = {}, Counter[int]()
        indices = itertools.product(*(range(len(edges) - 1) for edges in self.cuts))
        for index, rank in zip(indices, self.ranks):
            box = tuple(range(edges[place], edges[place + 1]) for edges, place in zip(self.cuts, index))
            cells[index] = GridCell(box, rank, filled[rank])
            filled[rank] += volume(box)
        return cells

    @functools.cached_property
    def elements(self) -> dict[int, int]:
        """How many elements each rank holds."""
        return {cell.rank: cell.offset + volume(cell.box) for cell in self.cells.values()}

    def cells_meeting(self, box: Box) -> Iterator[GridCell]:
        if volume(box):
            spans = (
                range(bisect.bisect_right(edges, wanted.start) - 1, bisect.bisect_left(edges, wanted.stop))
                for edges, wanted in zip(self.cuts, box, strict=True)
            )
            yield from (self.cells[index] for index in itertools.product(*spans))
