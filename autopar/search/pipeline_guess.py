"""Ranks pipelines by their layers' costs alone, so that only promising ones need a capture and a plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import schedules
from ..cost.collectives import traffic
from ..cost.hardware import Hardware
from ..cost.layers import LayerCost
from ..cost.memory import OPTIMIZERS, gradient_bytes, resting
from ..cost.schedule import StageCost, time_schedule
from ..ir import Axis, Collective, Kind, Mesh, Plan, Role, Step, Value
from ..passes.stages.request import default_schedule

__all__ = ["Balance", "Guess", "Shape", "guess", "shapes"]

#: From the blocks' seconds, each stage's pipeline rank and the microbatches, to the block that starts each stage.
Balance = Callable[[Sequence[float], Sequence[int], int], Sequence[int]]

_DEEPEST = 16


class Shape(NamedTuple):
    """A pipeline's depth, its stages for each rank, and its number of microbatches."""

    pipeline: int
    stages_per_rank: int
    microbatches: int


class Guess(NamedTuple):
    """A rough estimate of a step's time and peak bytes."""

    seconds: float
    peak: float


def shapes(world_size: int, layers: int, rows: int, fixed: dict[str, Any]) -> Iterator[Shape]:
    depths = [depth for depth in range(2, _DEEPEST + 1) if world_size % depth == 0]
    for depth in [fixed["pipeline"]] if "pipeline" in fixed else depths:
        chunks = fixed.get("stages_per_rank") or (len(fixed.get("cuts", ())) + 1) // depth
        counts = [depth * splits for splits in (1, 2, 4, 8) if splits <= rows]
        options = [chunks] if chunks else [1, 2], [fixed["microbatches"]] if fixed.get("microbatches") else counts
        yield from (Shape(depth, v, m) for v, m in itertools.product(*options) if depth * v <= layers and m >= depth)


def guess(shape: Shape, front: Plan, layers: Sequence[LayerCost], hardware: Hardware, balance: Balance) -> Guess:
    """Estimate a pipeline's step time and peak memory without planning it.

    `front` has the parameters, placed on the pipeline's mesh. `layers` are costed for one rank's whole batch, in the
    order in which they run.
    """
    depth, chunks, count = shape
    data, share = front.mesh.world_size // depth, depth / count
    schedule = schedules.generate(default_schedule(chunks), depth, count, chunks)
    starts = balance([layer.seconds for layer in layers], schedule.placement, 4 * depth)
    stages = [layers[first:last] for first, last in itertools.pairwise([*starts, len(layers)])]
    link = hardware.intra if front.mesh.world_size <= hardware.node_size else hardware.inter
    costs = []
    for stage in stages:
        # What does not shrink with the batch: launching ops, reading weights, and adding to their gradients.
        fixed = sum(layer.ops * hardware.op_seconds + 3 * layer.weights / hardware.memory_bandwidth for layer in stage)
        third = (share * sum(layer.seconds for layer in stage) + (1 - share) * fixed) / 3
        adding = 3 * sum(layer.weights for layer in stage) / hardware.update_bandwidth
        sending = link.latency + share * stage[-1].passed / link.bandwidth
        costs.append(StageCost(third, third, third + adding, link=sending))
    timing = time_schedule(schedule, costs, [share * sum(layer.saved for layer in stage) for stage in stages])

    weights = [0] * depth
    for pp_rank, stage in zip(schedule.placement, stages):
        weights[pp_rank] += sum(layer.weights for layer in stage)
    largest = max(front.parameters.values(), key=lambda parameter: math.prod(parameter.shape))
    widening, shards = largest.dtype.itemsize / largest.compute_dtype.itemsize, front.mesh.shard
    adamw = OPTIMIZERS["adamw"]
    seconds = timing.makespan + adamw.moved * widening * max(weights) / shards / hardware.update_bandwidth
    if data > 1:  # the last stage to finish has nothing to hide its reduction behind
        value = Value(Role.GRADIENT, "", (max(weights) // largest.compute_dtype.itemsize // chunks,), largest.dtype)
        reduction = Collective((Step(Kind.ALL_REDUCE, Axis.SHARD),), (value,), (value,), largest.reduce_dtype)
        seconds += sum(leg.seconds + leg.latency for leg in traffic(reduction, Mesh(shard=data), hardware).legs)
    # A rank's share of what the parameters take is that of its weights.
    parameters = front.parameters.values()
    static = sum(resting(front, parameters, adamw)) + gradient_bytes(front, parameters, reduced=False)
    gathered = sum(parameter.nbytes for parameter in parameters if parameter.sharded) / chunks
    held = (static + gathered) / sum(parameter.nbytes for parameter in parameters)
    return Guess(seconds, max(held * own + saved for own, saved in zip(weights, timing.peak_activations)))
