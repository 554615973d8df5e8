"""The time and the memory of a pipeline's stages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import fx

from ..ir import Axis, Plan, Value, ops
from ..ir.bundles import Phase
from ..ir.pipeline import body_name
from ..ir.values import Sizes, evaluate
from ..schedules import Action, Schedule
from .collectives import link_along
from .hardware import Hardware
from .memory import Memory, assumed_optimizer, gradient_bytes, resting
from .regions import RegionCosts
from .schedule import StageCost, peak_activations, time_schedule
from .schedule_search import TIE, search, steady_schedules
from .simulator import simulate
from .step import costs_for
from .track import Track
from .transfers import InFlight, Transfers


class StageModel:
    """The stages' times and memory, for choosing a schedule. It needs their bodies, and placed parameters."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        assert plan.trace and plan.staging
        self.plan, self.staging, sizes = plan, plan.staging, plan.trace.example_sizes
        regions, self.costs = costs_for(plan, sizes, hardware), []
        for index, (stage, pp_rank) in enumerate(zip(plan.stages, self.staging.placement)):
            bodies = [plan.programs[pp_rank].bodies.get(body_name(index, phase)) for phase in Phase]
            forward, backward, input_grad, weight_grad = (
                _seconds_of(body, plan, regions) if body else None for body in bodies
            )
            link = link_along(plan.mesh, Axis.PIPELINE, hardware)
            sent = sum(evaluate(value.nbytes, sizes) for value in stage.forward_sends)
            seconds = link.latency + sent / link.bandwidth
            self.costs.append(StageCost(forward or 0, input_grad or 0, weight_grad or 0, backward, seconds))
        #: The bytes that one microbatch leaves on each stage: after its forward, and after its input gradient.
        self.saved = [held_bytes(stage.saved, sizes) for stage in plan.stages]
        self.deferred = [held_bytes(stage.deferred, sizes) for stage in plan.stages]
        self._static = []
        for pp_rank in range(plan.mesh.pipeline):
            own = plan.at(pp_rank).parameters.values()
            state = sum(resting(plan, own, assumed_optimizer(plan)))
            self._static.append(state + gradient_bytes(plan, own, reduced=False))

    def seconds(self, action: Action) -> float:
        return self.costs[action.stage].seconds(action.kind)

    def lasting(self, pp_rank: int, resident: int) -> int:
        """The bytes of weights, summed gradients and optimizer state, with this many stages' weights gathered.

        With none, they are gathered layer by layer.
        """
        parameters, stages = self.plan.parameters, self.staging.stages_at(pp_rank)
        if resident:
            groups = [self.staging.weights_of(stage) for stage in stages]
        else:
            groups = [group for stage in stages for group in self.staging.weights[stage]]
        sizes = sorted(sum(parameters[name].nbytes for name in names if parameters[name].sharded) for names in groups)
        return self._static[pp_rank] + sum(sizes[-(resident or 1 + self.plan.strategy.prefetch) :])

    def peak(self, schedule: Schedule, resident: int) -> int:
        activations = peak_activations(schedule, self.saved, self.deferred)
        return max(self.lasting(pp_rank, resident) + int(held) for pp_rank, held in enumerate(activations))

    def fastest(self, limit: float, resident: int) -> Schedule:
        """The fastest schedule found whose peak is within the limit, or else the one that needs least."""
        ranks, placement, count = self.plan.mesh.pipeline, self.staging.placement, self.plan.microbatches
        least = [sum(self.saved[stage] for stage in self.staging.stages_at(pp_rank)) for pp_rank in range(ranks)]
        room = [max(limit - self.lasting(pp_rank, resident), need) for pp_rank, need in enumerate(least)]
        chunks = len(placement) // ranks
        return search(
            self.costs, self.saved, room, ranks, count, chunks, placement=placement, deferred_bytes=self.deferred
        )

    def faster_than(self, schedule: Schedule) -> tuple[tuple[Schedule, float], ...]:
        """Schedules that would be clearly faster if they had the memory, with their seconds."""
        own = time_schedule(schedule, self.costs).makespan
        steady = steady_schedules(self.costs, self.saved, self.deferred, self.staging.placement, self.plan.microbatches)
        return tuple((other, seconds) for other, seconds in steady.items() if own > (1 + TIE) * seconds)


def _seconds_of(body: fx.Graph, plan: Plan, regions: RegionCosts) -> float:
    """How long a body takes, with its waits for the transfers of activations.

    A whole backward hides some of those behind the gradients of weights, which its first half cannot.
    Members' own batches will hide each other's.
    """
    track, flights = Track(0, Memory()), dict[Any, InFlight]()
    transfers = Transfers(plan, regions, track, member=0, reduces=False)
    for node in body.nodes:
        if node.target is ops.run:
            region: Any = node.args[0]
            track.compute(region.name, regions.of(region).seconds)
        elif node.target is ops.start and not plan.own_batches:
            collective = ops.collective_of(node)
            if plan.strategy.overlap:
                collective = replace(collective, stream=collective.steps[0].axis.value)
            flights[node] = transfers.start(collective, None)
        elif node.target is ops.wait and node.args[0] in flights:
            transfers.wait(flights[node.args[0]])
    return simulate(track.tasks).makespan


def held_bytes(values: Iterable[Value], sizes: Sizes) -> int:
    """The bytes that these values hold. Views of the same memory count once."""
    return sum(
        evaluate(nbytes, sizes) for _, nbytes in {value.storage or (value.name, value.nbytes) for value in values}
    )
