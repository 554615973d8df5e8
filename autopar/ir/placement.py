"""The mesh of ranks, and where a tensor lives on it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from .boxes import Box, shape_of, whole_box


class Axis(StrEnum):
    """The mesh's axes, outermost first: a shard group is a run of consecutive ranks."""

    REPLICA = "replica"
    PIPELINE = "pipeline"
    SHARD = "shard"


class Mesh(NamedTuple):
    """How many ranks lie along each axis."""

    replica: int = 1
    pipeline: int = 1
    shard: int = 1

    @property
    def world_size(self) -> int:
        return math.prod(self)

    @property
    def data_axes(self) -> tuple[Axis, ...]:
        """The axes along which ranks compute gradients for different batches, which are then averaged."""
        return tuple(axis for axis in (Axis.REPLICA, Axis.SHARD) if self.size(axis) > 1)

    def size(self, axis: Axis) -> int:
        return int(getattr(self, axis))

    def stride(self, axis: Axis) -> int:
        return math.prod(self[self._fields.index(axis) + 1 :])

    def coordinate(self, rank: int, axis: Axis) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def group(self, rank: int, axis: Axis) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `axis` alone."""
        stride = self.stride(axis)
        first = rank - self.coordinate(rank, axis) * stride
        return tuple(range(first, first + self.size(axis) * stride, stride))


@dataclass(frozen=True)
class Replicate:
    """Every rank of the axis holds the same values."""


@dataclass(frozen=True)
class Shard:
    """Each rank of the axis holds a run of indices of `dim`, cut as `torch.chunk` cuts.

    A tensor that lacks this dimension, such as a bias under `Shard(1)`, is cut along its first.
    """

    dim: int = 0


@dataclass(frozen=True)
class Partial:
    """Every rank of the axis holds a term of a sum."""


@dataclass(frozen=True)
class Owned:
    """The ranks at these positions of the axis hold it; the others hold nothing."""

    indices: tuple[int, ...]


Placement = Replicate | Shard | Partial | Owned


class Placements(NamedTuple):
    """One placement for each axis of the mesh."""

    replica: Placement = Replicate()
    pipeline: Placement = Replicate()
    shard: Placement = Replicate()

    def on(self, axis: Axis) -> Placement:
        placement: Placement = getattr(self, axis)
        return placement

    def having(self, axis: Axis, placement: Placement) -> Placements:
        return self._replace(**{axis.value: placement})


@dataclass(frozen=True)
class Layout:
    """Which box of a tensor each rank holds. A scalar counts as one row.

    A tensor travels *packed*: flattened with the cut dimension first, so that each rank's part is one run of elements.
    If rows are cut, that is its own order.
    """

    mesh: Mesh
    placements: Placements
    shape: tuple[int, ...]
    on_host: bool = False  # the parts lie in host memory, though the tensor is the accelerator's

    def _dim_of(self, placement: Shard) -> int:
        rank = len(self.shape)
        return placement.dim % rank if -rank <= placement.dim < rank else 0

    @cached_property
    def _cuts(self) -> list[tuple[Axis, int]]:
        """Each axis that cuts the tensor, outermost first, with the dimension that it cuts."""
        return [(axis, self._dim_of(each)) for axis, each in zip(Axis, self.placements) if isinstance(each, Shard)]

    @cached_property
    def dim(self) -> int:
        """The dimension that the innermost of those axes cuts, or else the first."""
        return self._cuts[-1][1] if self._cuts else 0

    def holds(self, rank: int) -> bool:
        """Whether no `Owned` placement leaves this rank out. Its part may still be empty."""
        return all(
            self.mesh.coordinate(rank, axis) in placement.indices
            for axis, placement in zip(Axis, self.placements)
            if isinstance(placement, Owned)
        )

    def indices(self, rank: int) -> range:
        """The indices of `dim` that this rank holds."""
        return self.box(rank)[self.dim]

    def box(self, rank: int) -> Box:
        """This rank's part. Each axis cuts what the axes outside it have left. A scalar's box has one dimension."""
        box = list(whole_box(self.shape or (1,)))
        for axis, dim in self._cuts:
            chunk = -(-len(box[dim]) // self.mesh.size(axis))
            first = self.mesh.coordinate(rank, axis) * chunk
            box[dim] = box[dim][first : first + chunk]
        if not self.holds(rank):
            box[self.dim] = range(0)
        return tuple(box)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return shape_of(self.box(rank))

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """Return this rank's part, as a view of a tensor that broadcasts to the whole shape."""
        part = whole.expand(self.shape or (1,))
        for dim in {self.dim, *(dim for _, dim in self._cuts)}:
            indices = self.box(rank)[dim]
            part = part.narrow(dim, indices.start, len(indices))
        return part

    def elements(self, rank: int) -> slice:
        """This rank's part, as a slice of the packed tensor. Only one dimension may be cut."""
        indices, others = self.indices(rank), math.prod(self.shape[: self.dim] + self.shape[self.dim + 1 :])
        return slice(indices.start * others, indices.stop * others)

    def packed(self, tensor: Tensor) -> Tensor:
        """Pack the whole tensor or a part of it. That copies it, unless rows are cut and it is contiguous."""
        return (tensor.movedim(self.dim, 0) if self.dim else tensor).contiguous().view(-1)

    def unpacked(self, flat: Tensor, shape: tuple[int, ...]) -> Tensor:
        """View packed elements in the shape of the whole tensor, or of a part."""
        if not self.dim:
            return flat.view(shape)
        return flat.view(shape[self.dim], *shape[: self.dim], *shape[self.dim + 1 :]).movedim(0, self.dim)

    def is_primary(self, rank: int) -> bool:
        """Whether this rank is the first, in its replica, of those that hold the same part."""
        for axis in (Axis.PIPELINE, Axis.SHARD):
            placement = self.placements.on(axis)
            first = placement.indices[0] if isinstance(placement, Owned) else 0
            if not isinstance(placement, Shard) and self.mesh.coordinate(rank, axis) != first:
                return False
        return True
