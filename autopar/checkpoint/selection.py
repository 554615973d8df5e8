"""Selections: the parts of a tensor that have some indices in each dimension, with gaps or without."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from ..ir.boxes import Box, whole_box
from ..runtime.sharded import ShardedTensor

#: Ascending indices for each dimension. A box is one. Its elements make a tensor, whose indices are called *places*.
Selection = tuple[Sequence[int], ...]


def held_by_rank(tensor: Tensor) -> Selection:
    """Return the part of a tensor that this rank reads. Every rank reads a scalar."""
    if not isinstance(tensor, ShardedTensor) or not tensor.dim():
        return whole_box(tensor.shape)
    layout, rank = tensor.placed, tensor.shard_group.rank
    own = layout.box(rank)
    if not layout.split:
        return own
    dim = layout.split.dim
    runs = [box[dim] for box, _ in layout.boxes(rank)]
    return *own[:dim], runs[0] if len(runs) == 1 else [index for run in runs for index in run], *own[dim + 1 :]


def all_places(selection: Selection) -> Box:
    return whole_box([len(indices) for indices in selection])


def places_in(selection: Selection, box: Box) -> Box:
    """Return the places of the selected elements that lie in a box."""
    return tuple(
        range(bisect_left(indices, within.start), bisect_left(indices, within.stop))
        for indices, within in zip(selection, box, strict=True)
    )


def at_places(selection: Selection, places: Box) -> Selection:
    return tuple(indices[run.start : run.stop] for indices, run in zip(selection, places))


def bounds(selection: Selection, places: Box) -> Box:
    """Return the smallest box that holds the elements at these places. There must be some."""
    return tuple(range(indices[run[0]], indices[run[-1]] + 1) for indices, run in zip(selection, places))
