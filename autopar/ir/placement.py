"""The mesh of ranks, and where a tensor lives on it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import EnumType, StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .boxes import Box, boxes_of_run, intersection, shape_of, slices, whole_box
from .cuts import ExpertCut, Split, SplitTokens
from .deals import Dealt
from .routing import Routed


class _Listed(EnumType):
    def __iter__(cls) -> Iterator[Any]:
        return itertools.islice(super().__iter__(), len(cls))

    def __len__(cls) -> int:
        return 3


class Axis(StrEnum, metaclass=_Listed):
    """The mesh's axes, outermost first. A group along the innermost axis is a run of consecutive ranks.

    The last three add no ranks. Context groups are runs of the ranks along the data axes. The two axes of experts
    share out anew the ranks along the shard and tensor axes. Iterating yields the three axes for which every `Mesh`
    has an entry.
    """

    REPLICA = "replica"
    PIPELINE = "pipeline"
    SHARD = "shard"
    TENSOR = "tensor"
    CONTEXT = "context"
    EXPERT = "expert"
    EXPERT_SHARD = "expert_shard"


#: The axes along which weights are placed. Their sizes multiply to the number of ranks.
AXES = (Axis.REPLICA, Axis.PIPELINE, Axis.SHARD, Axis.TENSOR)


class _ByAxis(tuple[Any, ...]):
    """A named tuple with an entry for each axis. After the third, it ends with the last axis that is in use."""

    __slots__ = ()

    def _asdict(self) -> dict[str, Any]:
        return {axis.value: entry for axis, entry in zip(Axis.__members__.values(), self)}

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{axis}={entry!r}' for axis, entry in self._asdict().items())})"


class _Sizes(NamedTuple):
    replica: int
    pipeline: int
    shard: int


class Mesh(_ByAxis, _Sizes):
    """How many ranks lie along each axis."""

    __slots__ = ()

    def __new__(
        cls, replica: int = 1, pipeline: int = 1, shard: int = 1, tensor: int = 1, context: int = 1, expert: int = 1
    ) -> Self:
        others = [tensor, context, expert]
        while others[-1:] == [1]:
            others.pop()
        return tuple.__new__(cls, (replica, pipeline, shard, *others))

    @property
    def tensor(self) -> int:
        return math.prod(self[3:4])

    @property
    def context(self) -> int:
        return math.prod(self[4:5])

    @property
    def expert(self) -> int:
        return math.prod(self[5:6])

    @property
    def expert_shard(self) -> int:
        return self.shard * self.tensor // self.expert

    def folded(self, placements: Placements | None) -> Mesh:
        """The mesh that these placements speak of. For an expert's weight, its inner axes are those of experts."""
        is_folded = self.expert > 1 and placements is not None and placements.of_experts
        return Mesh(self.replica, self.pipeline, self.expert_shard, self.expert) if is_folded else self

    @property
    def shares_layers(self) -> bool:
        """Whether ranks compute a layer together."""
        return self.team_size > 1 or self.expert > 1

    @property
    def team_size(self) -> int:
        """The number of consecutive ranks that compute each layer together, along the tensor and the context axis."""
        return self.tensor * self.context

    @property
    def team_field(self) -> str:
        """The fields of a strategy that make ranks share layers, for a message."""
        return " and ".join(axis for axis in (Axis.TENSOR, Axis.CONTEXT, Axis.EXPERT) if self.size(axis) > 1)

    @property
    def team_name(self) -> str:
        """What such ranks make up, with its article."""
        return f"{'a' if self.team_size > 1 else 'an'} {self.team_field} group"

    def team(self, rank: int) -> tuple[int, ...]:
        first = rank - rank % self.team_size
        return tuple(range(first, first + self.team_size))

    @property
    def divides_model(self) -> bool:
        """Whether several ranks work on each batch, so that none has a gradient of its own batch alone."""
        return self.pipeline > 1 or self.shares_layers

    @property
    def world_size(self) -> int:
        return math.prod(self[: len(AXES)])

    @property
    def data_axes(self) -> tuple[Axis, ...]:
        """The axes along which ranks compute gradients for different tokens, which are then averaged."""
        return tuple(axis for axis in (Axis.REPLICA, Axis.SHARD) if self.size(axis) > 1)

    def size(self, axis: Axis) -> int:
        return int(getattr(self, axis))

    def stride(self, axis: Axis) -> int:
        if axis in AXES:
            return math.prod(self[AXES.index(axis) + 1 : len(AXES)])
        return {Axis.CONTEXT: self.tensor, Axis.EXPERT: 1, Axis.EXPERT_SHARD: self.expert}[axis]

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


#: Only the tensor axis has `Split` and `SplitTokens`, only the context axis `Dealt`, and only the expert axis `Routed`.
#: None of them has `Shard`.
Placement = Replicate | Shard | Partial | Owned | Split | SplitTokens | Dealt | Routed
_REPLICATED = Replicate()


class _Entries(NamedTuple):
    replica: Placement
    pipeline: Placement
    shard: Placement


class Placements(_ByAxis, _Entries):
    """One placement for each axis of the mesh."""

    __slots__ = ()

    def __new__(
        cls,
        replica: Placement = _REPLICATED,
        pipeline: Placement = _REPLICATED,
        shard: Placement = _REPLICATED,
        tensor: Placement = _REPLICATED,
    ) -> Self:
        return tuple.__new__(cls, (replica, pipeline, shard) + (tensor,) * (tensor != _REPLICATED))

    @property
    def tensor(self) -> Placement:
        (placement,) = self[3:] or (_REPLICATED,)
        return placement

    @property
    def of_experts(self) -> bool:
        return isinstance(self.tensor, Split) and isinstance(self.tensor.cut, ExpertCut)

    def on(self, axis: Axis) -> Placement:
        placement: Placement = getattr(self, _entry(axis))
        return placement

    def having(self, axis: Axis, placement: Placement) -> Placements:
        return self._replace(**{_entry(axis): placement})


def _entry(axis: Axis) -> str:
    return Axis.SHARD.value if axis is Axis.EXPERT_SHARD else axis.value


@dataclass(frozen=True)
class Layout:
    """Which box of a tensor each rank holds. A scalar counts as one row.

    A tensor travels *packed*: flattened with the cut dimension first, so that each rank's part is one run of elements.
    If rows are cut, that is its own order.

    If the tensor axis splits it, the other axes cut a member's part. A `box` then counts within that part, only
    `boxes` say where it lies in the whole, and only the layout `of_member` can be packed.
    """

    mesh: Mesh
    placements: Placements
    shape: tuple[int, ...]
    on_host: bool = False  # the parts lie in host memory, though the tensor is the accelerator's

    def __post_init__(self) -> None:
        object.__setattr__(self, "mesh", self.mesh.folded(self.placements))

    @property
    def split(self) -> Split | None:
        return split if isinstance(split := self.placements.tensor, Split) else None

    def of_member(self, rank: int) -> Layout:
        """The layout of what this rank's member of the tensor group holds, as a tensor of its own."""
        if not self.split:
            return self
        shape = self.split.local_shape(self.shape, self.mesh.coordinate(rank, Axis.TENSOR))
        return replace(self, placements=self.placements.having(Axis.TENSOR, Replicate()), shape=shape)

    def _dim_of(self, placement: Shard) -> int:
        rank = len(self.shape)
        return placement.dim % rank if -rank <= placement.dim < rank else 0

    @cached_property
    def _cuts(self) -> list[tuple[Axis, int]]:
        """Each axis that cuts the tensor, outermost first, with the dimension that it cuts."""
        return [(axis, self._dim_of(each)) for axis, each in zip(AXES, self.placements) if isinstance(each, Shard)]

    @cached_property
    def dim(self) -> int:
        """The dimension that the innermost of those axes cuts, or else the first."""
        return self._cuts[-1][1] if self._cuts else 0

    def holds(self, rank: int) -> bool:
        """Whether no `Owned` placement leaves this rank out. Its part may still be empty."""
        return all(
            self.mesh.coordinate(rank, axis) in placement.indices
            for axis, placement in zip(AXES, self.placements)
            if isinstance(placement, Owned)
        )

    def indices(self, rank: int) -> range:
        """The indices of `dim` that this rank holds."""
        return self.box(rank)[self.dim]

    def box(self, rank: int) -> Box:
        """This rank's part. Each axis cuts what the axes outside it have left. A scalar's box has one dimension."""
        box = list(whole_box(self.of_member(rank).shape or (1,)))
        for axis, dim in self._cuts:
            chunk = -(-len(box[dim]) // self.mesh.size(axis))
            first = self.mesh.coordinate(rank, axis) * chunk
            box[dim] = box[dim][first : first + chunk]
        if not self.holds(rank):
            box[self.dim] = range(0)
        return tuple(box)

    def boxes(self, rank: int) -> Iterator[tuple[Box, tuple[slice, ...]]]:
        """Yield each box of the whole tensor that this rank holds, with the index that picks it from its part."""
        own = self.box(rank)
        if not self.split:
            yield own, slices(own, own)
            return
        (dim, cut), first = self.split, 0
        for run in cut.runs(self.mesh.coordinate(rank, Axis.TENSOR)):
            held = intersection(own, (*own[:dim], range(first, first + len(run)), *own[dim + 1 :]))
            if held[dim]:
                indices = run[held[dim].start - first : held[dim].stop - first]
                yield (*held[:dim], indices, *held[dim + 1 :]), slices(held, own)
            first += len(run)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return shape_of(self.box(rank))

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """Return this rank's part of a tensor that broadcasts to the whole shape. Of one box, it is a view."""
        part = whole.expand(self.shape or (1,))
        if split := self.split:
            pieces = [runs.flatten(split.dim, split.dim + 1) for runs in self._runs(part, rank, split)]
            pieces = pieces or [part.new_empty(self.local_shape(rank))]
            return torch.cat(pieces, split.dim) if pieces[1:] else pieces[0]
        for dim in {self.dim, *(dim for _, dim in self._cuts)}:
            indices = self.box(rank)[dim]
            part = part.narrow(dim, indices.start, len(indices))
        return part

    def put(self, whole: Tensor, rank: int, part: Tensor) -> None:
        """Copy a rank's part into its place in a whole tensor."""
        whole = whole.view(self.shape or (1,))
        if not (split := self.split):
            self.part(whole, rank).copy_(part)
            return
        first = 0
        for runs in self._runs(whole, rank, split):
            count, length = runs.shape[split.dim : split.dim + 2]
            runs.copy_(part.narrow(split.dim, first, count * length).unflatten(split.dim, (count, length)))
            first += count * length

    def _runs(self, whole: Tensor, rank: int, split: Split) -> Iterator[Tensor]:
        """Yield a rank's part as views of the whole, in order: at most three for a segment of any number of runs.

        In a view, the split dimension has become two: the runs, and the indices of each.
        """
        (dim, cut), own, member = split, self.box(rank), self.mesh.coordinate(rank, Axis.TENSOR)
        for other, indices in enumerate(own):
            if other != dim:
                whole = whole.narrow(other, indices.start, len(indices))
        start = first = 0  # of the segment: in the whole, and in the member's part
        for outer, units, inner in cut.segments:
            held = cut.units_of(member, units)
            length = len(held) * inner
            segment = whole.narrow(dim, start, outer * units * inner).unflatten(dim, (outer, units * inner))
            ends = max(own[dim].start - first, 0), min(own[dim].stop - first, outer * length)
            for runs, indices in boxes_of_run((outer, length), *ends):
                picked = segment.narrow(dim, runs.start, len(runs))
                yield picked.narrow(dim + 1, held.start * inner + indices.start, len(indices))
            start, first = start + outer * units * inner, first + outer * length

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
        for axis in (Axis.PIPELINE, Axis.SHARD, Axis.TENSOR):
            placement = self.placements.on(axis)
            first = placement.indices[0] if isinstance(placement, Owned) else 0
            if not isinstance(placement, Shard | Split) and self.mesh.coordinate(rank, axis) != first:
                return False
        return True
