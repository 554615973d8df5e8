"""The mesh of ranks, and where a tensor lives on it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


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
    """Each rank of the axis holds a run of rows, cut as `torch.chunk` cuts."""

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
    """Which rows of a tensor each rank holds. A scalar counts as one row."""

    mesh: Mesh
    placements: Placements
    shape: tuple[int, ...]

    @property
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def holds(self, rank: int) -> bool:
        """Whether no `Owned` placement leaves this rank out. Its run of rows may still be empty."""
        return all(
            self.mesh.coordinate(rank, axis) in placement.indices
            for axis, placement in zip(Axis, self.placements)
            if isinstance(placement, Owned)
        )

    def rows(self, rank: int) -> range:
        if not self.holds(rank):
            return range(0)
        if not isinstance(self.placements.shard, Shard):
            return range(self.row_count)
        chunk = -(-self.row_count // self.mesh.shard)
        first = self.mesh.coordinate(rank, Axis.SHARD) * chunk
        return range(min(first, self.row_count), min(first + chunk, self.row_count))

    def elements(self, rank: int) -> slice:
        """This rank's part, as a slice of the flattened tensor."""
        rows = self.rows(rank)
        return slice(rows.start * self.row_size, rows.stop * self.row_size)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of this rank's part. A scalar's is `(1,)` or `(0,)`."""
        return (len(self.rows(rank)), *self.shape[1:])

    def is_primary(self, rank: int) -> bool:
        """Whether this rank is the first, in its replica, of those that hold the same rows."""
        for axis in (Axis.PIPELINE, Axis.SHARD):
            placement = self.placements.on(axis)
            first = placement.indices[0] if isinstance(placement, Owned) else 0
            if not isinstance(placement, Shard) and self.mesh.coordinate(rank, axis) != first:
                return False
        return True
