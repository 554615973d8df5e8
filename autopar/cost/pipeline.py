"""The time and the memory of a pipeline's stages."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..ir import Plan, Value, calls, ops
from ..ir.pipeline import PHASES, body_name
from ..ir.values import Sizes, evaluate
from ..schedules import Action, Schedule
from .hardware import Hardware
from .regions import RegionCosts
from .schedule import StageCost, peak_activations

#: Adam's two moments.
OPTIMIZER_STATES = 2


class StageModel:
    """What the choice of a schedule rests on. It needs the stages' bodies, and nothing of later passes."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        assert plan.trace and plan.staging
        self.plan, self.staging, sizes = plan, plan.staging, plan.trace.example_sizes
        regions, self.costs = RegionCosts(sizes, hardware), []
        for index, (stage, position) in enumerate(zip(plan.stages, self.staging.placement)):
            bodies = [plan.programs[position].bodies.get(body_name(index, verb)) for verb in PHASES]
            forward, backward, input_grad, weight_grad = (
                sum(regions.of(node.args[0]).seconds for node in calls(body, ops.run)) if body else None  # type: ignore[arg-type]
                for body in bodies
            )
            link = hardware.intra if plan.mesh.pipeline * plan.mesh.shard <= hardware.node_size else hardware.inter
            sent = sum(evaluate(value.nbytes, sizes) for value in stage.forward_sends)
            seconds = link.latency + sent / link.bandwidth
            self.costs.append(StageCost(forward or 0, input_grad or 0, weight_grad or 0, backward, seconds))
        #: The bytes that one microbatch leaves on each stage.
        self.saved = [max(held_bytes(stage.saved, sizes), held_bytes(stage.deferred, sizes)) for stage in plan.stages]

    def seconds(self, action: Action) -> float:
        return self.costs[action.stage].seconds(action.kind)

    def lasting(self, position: int, resident: int) -> int:
        """The bytes of weights, summed gradients and optimizer state, with this many stages' weights whole."""
        plan, shard = self.plan, self.plan.mesh.shard
        total = 0
        for parameter in plan.at(position).parameters.values():
            whole = math.prod(parameter.shape) * parameter.dtype.itemsize
            total += whole // shard + parameter.trainable * (whole + OPTIMIZER_STATES * whole // shard)
            if plan.strategy.zero < 3 or shard == 1:
                total += parameter.nbytes - (whole // shard if parameter.dtype == parameter.compute_dtype else 0)
        if plan.strategy.zero == 3 and shard > 1:
            stages = [self.staging.weights_of(stage) for stage in self.staging.stages_at(position)]
            total += sum(sorted(sum(plan.parameters[name].nbytes for name in names) for names in stages)[-resident:])
        return total

    def peak(self, schedule: Schedule, resident: int) -> int:
        activations = peak_activations(schedule, self.saved)
        return int(max(peak + self.lasting(position, resident) for position, peak in enumerate(activations)))


def held_bytes(values: Iterable[Value], sizes: Sizes) -> int:
    """Views of the same memory count once."""
    return sum(
        evaluate(nbytes, sizes) for _, nbytes in {value.storage or (value.name, value.nbytes) for value in values}
    )
