"""Copies between a tensor and the parts of it that the members of a context group hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..ir.deals import Dealt


def shape_held(shape: Sequence[int], dealt: Dealt, member: int) -> list[int]:
    dim, deal = dealt
    return [*shape[:dim], deal.outer * deal.held_by(member) * deal.inner, *shape[dim + 1 :]]


def take_part(whole: Tensor, dealt: Dealt, member: int, part: Tensor) -> None:
    for in_whole, in_part in _matching(whole, dealt, member, part):
        in_part.copy_(in_whole)


def put_part(whole: Tensor, dealt: Dealt, member: int, part: Tensor) -> None:
    for in_whole, in_part in _matching(whole, dealt, member, part):
        in_whole.copy_(in_part)


def _matching(whole: Tensor, dealt: Dealt, member: int, part: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each run of a member's positions, as a view of the whole and as one of its part."""
    dim, deal = dealt
    runs = deal.runs(member)
    whole = whole.unflatten(dim, (deal.outer, deal.count, deal.inner))
    pieces = part.unflatten(dim, (deal.outer, deal.held_by(member), deal.inner)).split(list(map(len, runs)), dim + 1)
    for run, piece in zip(runs, pieces):
        if run:
            yield whole.narrow(dim + 1, run.start, len(run)), piece
