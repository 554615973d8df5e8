"""Says which tensors of a collective travel packed together. The runtime and the cost model both follow it."""

from __future__ import annotations

import math

from .cuts import Split
from .ops import Collective, Kind
from .placement import Layout, Mesh, Placements, Shard

#: Up to this size, copying a tensor costs less than moving it on its own.
SMALL_BYTES = 256 * 1024
#: The copies take launches too, so this many small tensors still travel on their own.
_FEW = 4

_BY_ROWS = (Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_REDUCE)


def small_tensors(collective: Collective, mesh: Mesh) -> list[int]:
    """The positions of the tensors to pack: small ones of one dtype and placement, whose rows divide evenly."""
    kinds = {step.kind for step in collective.steps}
    if len(collective.operands) <= _FEW or not kinds or not kinds.issubset(_BY_ROWS):
        return []
    alike: dict[object, list[int]] = {}
    for place, (operand, result) in enumerate(zip(collective.operands, collective.results)):
        placements = (result if collective.reduces else operand).placements or Placements()
        shape = tuple(map(int, operand.shape))
        members = mesh.shard if isinstance(placements.shard, Shard) else 1
        is_small = 0 < math.prod(shape) * collective.dtype.itemsize <= SMALL_BYTES
        if isinstance(placements.tensor, Split):  # members' parts may differ in shape
            continue
        if is_small and shape and not shape[0] % members and not Layout(mesh, placements, shape).dim:
            alike.setdefault((operand.dtype, result.dtype, placements), []).append(place)
    places = max(alike.values(), key=len, default=[])
    return places if len(places) > _FEW else []
