"""Boxes: the parts of a tensor that have one range of indices in each dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

Box = tuple[range, ...]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def intersection(first: Box, second: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def slices(box: Box, within: Box) -> tuple[slice, ...]:
    """Return the index that picks `box` from a tensor that holds the box `within`."""
    return tuple(slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in zip(box, within))


def halves(box: Box, is_small: Callable[[Box], bool]) -> Iterator[Box]:
    """Halve a box again and again, until each part is small. The parts follow each other in row-major order."""
    if is_small(box):
        yield box
        return
    dim = next(dim for dim, indices in enumerate(box) if len(indices) > 1)
    middle = len(box[dim]) // 2
    for half in (box[dim][:middle], box[dim][middle:]):
        yield from halves((*box[:dim], half, *box[dim + 1 :]), is_small)


def boxes_of_run(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the few boxes that make up the elements from `start` to `stop` of a flattened tensor."""
    if not shape and start < stop:
        yield ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, row_size)
        if offset == 0 and (rows := (stop - start) // row_size):
            yield range(row, row + rows), *whole_box(shape[1:])
            start += rows * row_size
        else:
            end = min(stop - row * row_size, row_size)
            yield from ((range(row, row + 1), *box) for box in boxes_of_run(shape[1:], offset, end))
            start = row * row_size + end
