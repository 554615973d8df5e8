"""Guesses which ops Inductor joins into one kernel, whose intermediate results then never reach memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

__all__ = ["FusedKernel", "Fusible", "kernels_of"]


class Fusible(NamedTuple):
    """An op of a region. Other ops are referred to by position."""

    sources: tuple[int, ...]
    shows: int | None  # the op whose result it only views or picks
    fuses: bool  # Inductor writes code for it, and calls no library


class FusedKernel(NamedTuple):
    """Some ops, the results of others that they read, and those of their own that others read."""

    members: list[int]
    reads: set[int]
    writes: set[int]


def kernels_of(ops: Sequence[Fusible], returned: Sequence[int]) -> list[FusedKernel]:
    """Join each op with those that it reads, unless a call of a library must run between them."""
    makers, depths, groups = list[int](), list[int](), dict[int, list[int]]()
    for index, op in enumerate(ops):
        makers.append(index if op.shows is None else makers[op.shows])
        before = [makers[source] for source in op.sources]
        is_call = bool(before) and op.shows is None and not op.fuses
        depths.append(max((depths[maker] for maker in before), default=0) + is_call)
        if op.fuses:
            joined = (groups[maker] for maker in before if maker in groups and depths[maker] == depths[index])
            members = sorted({index}.union(*joined))
            groups |= dict.fromkeys(members, members)

    kernels = {members[0]: FusedKernel(members, set(), set()) for members in groups.values()}
    uses = [(index, source) for index, op in enumerate(ops) if op.shows is None for source in op.sources]
    for reader, source in [*uses, *((None, result) for result in returned)]:
        reading, writing = (groups[each][0] if each in groups else None for each in (reader, makers[source]))
        if reading != writing and reading is not None:
            kernels[reading].reads.add(source)
        if reading != writing and writing is not None:
            kernels[writing].writes.add(makers[source])
    return list(kernels.values())
