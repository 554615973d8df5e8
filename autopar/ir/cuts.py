"""Cuts: how the members of a group of ranks share out the indices of one dimension."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch

if TYPE_CHECKING:
    from .values import Size


class Segment(NamedTuple):
    """A run of indices, viewed as `[outer, units, inner]`. Each member gets a run of the units, such as whole heads."""

    outer: Size
    units: int
    inner: Size

    @property
    def size(self) -> Size:
        return self.outer * self.units * self.inner


@dataclass(frozen=True)
class Cut:
    """A dimension as a row of segments, each of which is shared out by itself, as the parts of a fused weight must be.

    A member holds its indices in their order. No member holds more than the first.
    """

    segments: tuple[Segment, ...]
    members: int

    @staticmethod
    def of(segments: Iterable[Segment], members: int) -> Cut:
        """Make a cut in its one form, so that two ways to spell an even share compare equal."""
        merged: list[Segment] = []
        for outer, units, inner in segments:
            if units % members == 0:
                units, inner = members, units // members * inner
            if merged and merged[-1][1:] == (units, inner):
                outer += merged.pop().outer
            merged.append(Segment(plain(outer), units, plain(inner)))
        return Cut(tuple(merged), members)

    @property
    def size(self) -> Size:
        return sum(segment.size for segment in self.segments)

    def local_size(self, member: int) -> Size:
        return sum(outer * len(self.units_of(member, units)) * inner for outer, units, inner in self.segments)

    def runs(self, member: int) -> Iterator[range]:
        """Yield a member's indices. The sizes must be numbers."""
        for start, (_, units, inner) in self._repetitions():
            own = self.units_of(member, units)
            yield range(start + own.start * inner, start + own.stop * inner)

    def around(self, before: Size, after: Size) -> Cut | None:
        """Return the cut of `[before, this dimension, after]` flattened, if it has one."""
        if before != 1 and len(self.segments) > 1:
            return None
        segments = [Segment(outer * before, units, inner * after) for outer, units, inner in self.segments]
        return Cut.of(segments, self.members)

    def within(self, before: Size, after: Size) -> Cut | None:
        """Return the cut of the middle of `[before, middle, after]`, if this dimension is that and only it is cut."""
        if before != 1 and len(self.segments) > 1:
            return None
        segments = [(quotient(outer, before), units, quotient(inner, after)) for outer, units, inner in self.segments]
        if any(None in segment for segment in segments):
            return None
        return Cut.of(map(Segment._make, segments), self.members)

    def sliced(self, indices: range) -> Cut | None:
        """Return the cut of a slice, if every member can take its part of that from its own indices."""
        if not all(isinstance(size, int) for segment in self.segments for size in segment):
            return None
        if indices.step > 1:
            reaches_both_ends = len(indices) * indices.step == self.size
            return self.within(1, indices.step) if reaches_both_ends else None
        inside = [
            single
            for start, single in self._repetitions()
            if indices.start <= start and start + single.size <= indices.stop
        ]
        is_exact = sum(single.size for single in inside) == len(indices)
        return Cut.of(inside, self.members) if inside and is_exact else None

    def units_of(self, member: int, units: int) -> range:
        """Return the units of a segment that a member holds."""
        each, left_over = divmod(units, self.members)
        first = member * each + min(member, left_over)
        return range(first, first + each + (member < left_over))

    def _repetitions(self) -> Iterator[tuple[int, Segment]]:
        """The segments with an `outer` of one that make up the cut, and where each starts."""
        singles = [Segment(1, units, inner) for outer, units, inner in self.segments for _ in range(outer)]
        return zip(itertools.accumulate((single.size for single in singles), initial=0), singles)


class ExpertCut(Cut):
    """The cut of a weight's experts. It lies along the tensor axis of the `folded` mesh."""


class Split(NamedTuple):
    """The placement of a tensor of which each member holds some indices of one dimension."""

    dim: int
    cut: Cut

    def local_shape(self, shape: Sequence[Size], member: int) -> tuple[Size, ...]:
        """Return the shape of a member's part, given the whole tensor's or that of any part."""
        return *shape[: self.dim], self.cut.local_size(member), *shape[self.dim + 1 :]


@dataclass(frozen=True)
class SplitTokens:
    """The placement of a tensor of which each member holds a run of the tokens that these dimensions make up.

    A part has its tokens in the last of the dimensions, and the others have size one.
    """

    dims: tuple[int, ...]


def share_of(tokens: Any, members: int, member: int) -> tuple[Any, Any]:
    """Return where a member's tokens start and end, cut as `torch.chunk` cuts. Their number may be a `SymInt`."""
    each = (tokens + members - 1) // members
    start = torch.sym_min(member * each, tokens) if member > 1 else member * each
    end = tokens if member == members - 1 else torch.sym_min((member + 1) * each, tokens) if member else each
    return start, end


def joined(parts: dict[range, Cut], size: int) -> Cut | None:
    """Return the cut of a dimension from the cuts of its slices, if they make up all of it."""
    ranges = sorted(parts, key=lambda indices: indices.start)
    first = parts[ranges[0]]
    if ranges[0].step > 1:
        whole = first.around(1, ranges[0].step)
    else:
        whole = Cut.of([segment for indices in ranges for segment in parts[indices].segments], first.members)
    if whole is None or whole.size != size:
        return None
    return whole if all(whole.sliced(indices) == cut for indices, cut in parts.items()) else None


def quotient(size: Size, divisor: Size) -> Size | None:
    """Divide a size, if it is a multiple of the divisor whatever its symbols stand for."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    whole, denominator = sympy.fraction(sympy.cancel(sympy.sympify(size) / divisor))
    return whole if denominator == 1 and whole.is_integer else None


def plain(size: Size) -> Size:
    """Return a size in its one form, so that equal ones compare equal."""
    size = size if isinstance(size, int) else sympy.expand(size)
    return size if isinstance(size, int) or not size.is_number else int(size)
