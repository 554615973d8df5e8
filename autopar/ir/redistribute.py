"""Works out the steps of the collective that takes a value from some placements to others, on any axes."""

from __future__ import annotations

import functools
from dataclasses import replace

from .cuts import Split, SplitTokens
from .deals import Dealt
from .ops import Kind, Step
from .placement import AXES, Axis, Mesh, Owned, Partial, Placement, Placements, Replicate, Shard
from .routing import Routed


@functools.lru_cache(maxsize=1024)
def steps_between(mesh: Mesh, source: Placements, target: Placements) -> tuple[Step, ...]:
    """One step for each axis on which the placements differ. A sum over a data axis is divided by that axis's size.

    Reductions start with the innermost data axis, so that only parts cross the others. Gathers end with it.
    """
    if (folded := mesh.folded(source)) != mesh:
        steps = steps_between(folded, source, target)
        return tuple(replace(step, axis=Axis.EXPERT_SHARD) if step.axis is Axis.SHARD else step for step in steps)
    changed = [axis for axis in AXES if source.on(axis) != target.on(axis) and mesh.size(axis) > 1]
    if Partial() in source:
        data = [axis for axis in reversed(changed) if axis in mesh.data_axes]
        changed = data + [axis for axis in changed if axis not in data]
    return tuple(step_between(mesh, axis, source.on(axis), target.on(axis)) for axis in changed)


def step_between(mesh: Mesh, axis: Axis, source: Placement, target: Placement) -> Step:
    """The step that leads from one placement to another along an axis."""
    divisor = mesh.size(axis) if axis in mesh.data_axes else 1
    match source, target:
        case Split(), Owned():
            return Step(Kind.GATHER, axis)
        case (Dealt(), Dealt()) | (Routed(), Routed()):
            return Step(Kind.ALL_TO_ALL, axis)
        case Shard() | Split() | SplitTokens() | Dealt(), Replicate():
            return Step(Kind.ALL_GATHER, axis)
        case Owned(), Replicate():
            return Step(Kind.BROADCAST, axis)
        case Partial(), Shard() | SplitTokens() | Dealt():
            return Step(Kind.REDUCE_SCATTER, axis, divisor=divisor)
        case Partial(), Replicate():
            return Step(Kind.ALL_REDUCE, axis, divisor=divisor)
        case Partial(), Owned((_,)):
            return Step(Kind.REDUCE, axis, divisor=divisor)
        case Partial(), Owned(holders) if axis not in mesh.data_axes:  # only they have terms
            return Step(Kind.ALL_REDUCE, axis, members=holders, divisor=divisor)
    raise ValueError(f"no collective leads from {source} to {target} along the {axis} axis")
