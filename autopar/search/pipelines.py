"""A pipeline's time and memory: one microbatch is simulated, and then a schedule of stages that take as long."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import schedules
from ..cost.collectives import link_along
from ..cost.memory import assumed_optimizer, gradient_bytes, resting, updated_bytes
from ..cost.reserve import GAP_SHARE
from ..cost.schedule import StageCost, time_schedule
from ..cost.step import Passage, Prediction, predict_call
from ..driver.settings import mesh_for
from ..errors import StrategyError
from ..ir import Axis, Plan
from ..passes.stages.balance import balance
from ..passes.stages.request import default_schedule, requested
from ..strategy import Strategy
from .estimates import Estimate
from .sketches import Request, Sketcher, team_of

#: A pipeline's rank joins about so many more than one that runs all layers.
_COMMUNICATORS = 3
_OF_PIPELINES = {"pipeline": 1, "schedule": None, "microbatches": None, "stages_per_rank": None, "cuts": ()}


class _Layer(NamedTuple):
    """What a layer takes for one microbatch, in seconds and bytes. Those of a stage add up, but for the last."""

    forward: float
    backward: float
    saved: float
    lasting: float  # its weights, summed gradients and optimizer state
    once: float  # the seconds of a step in which its weights and gradients travel
    update: float
    working: float  # what it adds while it runs, which its weights' gradients may wait with
    passed: float


def microbatch_of(strategy: Strategy, world_size: int, rows: int) -> Request:
    """The plan of one microbatch through all layers. A stage keeps its weights whole, as under ZeRO-1."""
    changes: dict[str, Any] = _OF_PIPELINES | ({"zero": 1, "prefetch": 1} if strategy.zero > 1 else {})
    offload = ["optimizer" if what == "weights" else what for what in strategy.offload]
    splits = (strategy.microbatches or strategy.pipeline) // strategy.pipeline
    flat = replace(strategy, **changes, offload=offload, assumed_accumulation=1)
    return Request(flat, world_size // strategy.pipeline, -(-rows // max(splits, 1)))


class PipelineEstimates:
    """Estimates pipelines for one search."""

    def __init__(self, sketcher: Sketcher) -> None:
        self._sketcher = sketcher
        self._layers: dict[Request, tuple[list[_Layer], Prediction]] = {}
        self._calls: dict[Any, Prediction] = {}
        self._schedules: dict[Any, schedules.Schedule] = {}
        self._starts: dict[Any, Sequence[int]] = {}

    def estimate(self, strategy: Strategy, world_size: int, rows: int) -> Estimate:
        mesh, hardware = mesh_for(strategy, world_size), self._sketcher.hardware
        requested(strategy)  # refuses a schedule or cuts that do not suit the pipeline
        request = microbatch_of(strategy, world_size, rows)
        if request not in self._layers:
            self._layers[request] = self._measure(request)
        (layers, call), schedule = self._layers[request], self._schedule(strategy)
        stages, link = self._stages(layers, schedule), link_along(mesh, Axis.PIPELINE, hardware)
        costs = []
        for stage in stages:
            weight_grad = min(stage.forward, stage.backward / 2)
            sending = link.latency + stage.passed / link.bandwidth
            costs.append(StageCost(stage.forward, stage.backward - weight_grad, weight_grad, link=sending))
        timing = time_schedule(schedule, costs, [stage.saved for stage in stages])

        peaks, updates = [], []
        for pp_rank, activations in enumerate(timing.peak_activations):
            own = [stage for stage, home in zip(stages, schedule.placement) if home == pp_rank]
            moving = max(stage.working for stage in own) + activations
            peaks.append(_joined(own).lasting + (1 + GAP_SHARE * any(call.reserve)) * moving)
            updates.append(_joined(own).update)
        communicators = _COMMUNICATORS * hardware.communicator_memory * any(call.reserve)
        # The stage that starts first and ends last has nothing to hide its weights and gradients behind.
        calls, once = strategy.assumed_accumulation, stages[0].once
        once *= calls if strategy.zero > 1 else 1
        busy = calls * timing.makespan * (1 - timing.bubble)
        return Estimate(
            seconds=calls * timing.makespan + once + max(updates),
            peak=max(peaks) + sum(call.reserve) + communicators,
            exposed=once + busy * call.exposed_seconds / call.step_seconds,
            idle=calls * timing.makespan - busy,
        )

    def _schedule(self, strategy: Strategy) -> schedules.Schedule:
        chunks, count = strategy.stages_per_rank or 1, strategy.microbatches or strategy.pipeline
        if (key := (strategy.pipeline, count, chunks)) not in self._schedules:
            self._schedules[key] = schedules.generate(default_schedule(chunks), *key)
        return self._schedules[key]

    def _stages(self, layers: Sequence[_Layer], schedule: schedules.Schedule) -> list[_Layer]:
        """Share the layers out. The first strategy to need a placement balances it for all."""
        if len(layers) < schedule.stages:
            raise StrategyError(f"The model runs {len(layers)} layers, too few for {schedule.stages} stages.")
        if (key := (schedule.placement, len(layers))) not in self._starts:
            seconds = [layer.forward + layer.backward for layer in layers]
            self._starts[key] = balance(seconds, schedule.placement, 4 * schedule.ranks)
        return [_joined(layers[first:last]) for first, last in itertools.pairwise([*self._starts[key], len(layers)])]

    def _measure(self, request: Request) -> tuple[list[_Layer], Prediction]:
        sketcher, strategy = self._sketcher, request.strategy
        front = sketcher.fronts(request)[0]
        plan, costs = sketcher.finished(front), sketcher.costs(front, request.rows)
        # A call under `no_sync` is the same on any number of ranks.
        if (key := (team_of(strategy), strategy.recompute, strategy.offload, request.rows)) not in self._calls:
            self._calls[key] = predict_call(plan, costs, last=False)
        call, travelling = self._calls[key], predict_call(plan, costs).weight_seconds
        weights = sum(parameter.nbytes for parameter in plan.parameters.values())
        layers = {}
        for label, layer in sketcher.layers(request).items():
            forward, backward = (call.layers.get((label, phase), Passage()) for phase in (False, True))
            lasting, update, nbytes = _of_weights(plan, layer.weights)
            adding = 2 * nbytes / sketcher.hardware.update_bandwidth  # to the sums of gradients
            saved = max(0, min(forward.grown, layer.saved))  # the rest is still on its way, or has been offloaded
            layers[label] = _Layer(
                forward.seconds,
                backward.seconds + adding,
                saved,
                lasting,
                travelling * nbytes / weights,
                update / sketcher.hardware.update_bandwidth,
                max(forward.added - saved, backward.added),
                layer.passed,
            )
        layers.pop("inputs", None)
        return sketcher.of_all(layers), call


def _of_weights(plan: Plan, names: frozenset[str]) -> tuple[int, int, int]:
    """The bytes that these weights keep through a step, those that their update moves, and their own."""
    parameters, optimizer = [plan.parameters[name] for name in names], assumed_optimizer(plan)
    state = resting(plan, parameters, optimizer)
    lasting = state.weights + state.optimizer + gradient_bytes(plan, parameters, reduced=False)
    moved = optimizer.moved * sum(updated_bytes(each, plan, 0) for each in parameters if each.trainable)
    return lasting, moved, sum(each.nbytes for each in parameters)


def _joined(layers: Sequence[_Layer]) -> _Layer:
    return _Layer(*map(sum, zip(*layers)))._replace(passed=layers[-1].passed)
