"""Deals: how the members of a context group share out the positions of a sequence.

Each member has two pieces. The first lie in the members' order from the sequence's start, and the second in that order
from its end, so that all have as much to do under a causal mask.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .cuts import plain, quotient

if TYPE_CHECKING:
    from .values import Size


def pieces_of(length: int, members: int, member: int) -> tuple[range, range]:
    """Return a member's positions. The members' numbers of them differ by one at most, and the first has most."""
    each, left_over = divmod(length, members)
    count, fuller = each + (member < left_over), min(member, left_over)
    start = fuller * ((each + 1) // 2) + (member - fuller) * (each // 2)
    end = length - (member * each + fuller - start)
    return range(start, start + count // 2), range(end - (count - count // 2), end)


@dataclass(frozen=True)
class Deal:
    """A dimension, viewed as `[outer, count, inner]`, that holds `count` positions of a sequence from `start` on."""

    members: int
    length: Size  # of the sequence
    start: Size
    count: Size
    outer: Size = 1
    inner: Size = 1

    @staticmethod
    def of(length: Size, members: int) -> Deal:
        """Make the deal of a dimension that is a whole sequence."""
        return Deal(members, plain(length), 0, plain(length))

    def window(self, start: Size, count: Size) -> Deal:
        """Return the deal of a dimension that is `count` positions of this one's, from `start` on."""
        return Deal(self.members, self.length, plain(self.start + start), plain(count))

    def around(self, before: Size, after: Size) -> Deal:
        """Return the deal of `[before, this dimension, after]` flattened."""
        return replace(self, outer=plain(self.outer * before), inner=plain(self.inner * after))

    def within(self, before: Size, after: Size) -> Deal | None:
        """Return the deal of the middle of `[before, middle, after]`, if this dimension is that and has its count."""
        outer, inner = quotient(self.outer, before), quotient(self.inner, after)
        return None if outer is None or inner is None else replace(self, outer=plain(outer), inner=plain(inner))

    def runs(self, member: int) -> list[range]:
        """Return a member's indices among the `count`. The sizes must be numbers."""
        pieces, indices = pieces_of(self.length, self.members, member), range(self.count)
        return [indices[max(piece.start - self.start, 0) : max(piece.stop - self.start, 0)] for piece in pieces]

    def held_by(self, member: int) -> int:
        """Return how many positions a member has. The sizes must be numbers."""
        return sum(map(len, self.runs(member)))


class Dealt(NamedTuple):
    """The placement of a tensor of which each member of a context group holds its positions, in their order."""

    dim: int
    cut: Deal


def _positions(length: int, start: int, count: int, members: int, member: int, device: torch.device) -> Tensor:
    """Return the indices of a member's positions, in a dimension with this deal."""
    runs = Deal(members, length, start, count).runs(member)
    return torch.cat([torch.arange(run.start, run.start + len(run), device=device) for run in runs])


_LIBRARY = torch.library.Library("autopar", "FRAGMENT")
_LIBRARY.define("positions(SymInt length, SymInt start, SymInt count, int members, SymInt member, Device on) -> Tensor")
_LIBRARY.impl("positions", _positions, "CompositeExplicitAutograd")
POSITIONS = torch.ops.autopar.positions.default
