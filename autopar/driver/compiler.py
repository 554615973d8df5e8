"""Joins capture to the passes: from a model and a call to a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..capture import Capture, Settings
from ..capture.ties import Tie, find_ties
from ..capture.tracing.origins import find_layers
from ..cost.hardware import Hardware, default_hardware
from ..errors import CaptureError, StrategyError, UsageError
from ..ir import Axis, Mesh, Parameter, Plan, Role
from ..ir.aten import owner, written
from ..ir.order import Order
from ..ir.pipeline import Staging
from ..ir.values import Sizes, describe
from ..passes import Instrument, hold_to_placement, pass_order, run_passes
from ..passes.stages.request import requested
from ..strategy import Strategy
from ..strategy.options import suggest
from .budget import Load, check_resting, fit_schedule, refit, within_limit

#: The passes before this one look at one graph alone; those from it on follow the order that ranks agree on.
_FIRST_AGREED = "shard_optimizer_states"


def settings_for(model: nn.Module, strategy: Strategy, loss_fn: Callable[[Any, Any], Any] | None) -> Settings:
    """The settings for capturing a model. Checks that the model is one that autopar can train under this strategy."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"autopar compiles a torch.nn.Module, not a {type(model).__name__}.")
    parameters = dict(model.named_parameters())
    if not parameters:
        raise UsageError("The model has no parameters, so there is nothing to train.")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} belongs to a lazy module. Run the model once before autopar.compile.")
        if type(parameter) is not nn.Parameter:
            raise UsageError(
                f"{name} is a {type(parameter).__name__}: it is sharded or quantised already. "
                f"Compile a model with ordinary parameters, once."
            )
    devices = {parameter.device for parameter in parameters.values() if not parameter.is_meta}
    if len(devices) > 1:
        raise UsageError(
            f"The parameters lie on {sorted(map(str, devices))}. Move the model to this rank's one device."
        )
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise UsageError(f"{path} has sparse gradients, which autopar does not reduce. Build it with sparse=False.")
    for field, names in (("cuts", strategy.cuts), ("opaque", strategy.opaque)):
        for name in names:
            if name not in modules:
                raise StrategyError(f"{field} names {name!r}, which is no module of the model.{suggest(name, modules)}")
    layers = find_layers(modules) | set(strategy.cuts) if strategy.recompute_layers else set()
    for name in set(strategy.recompute_layers) - layers:
        raise StrategyError(f"recompute_layers names {name!r}, which is no layer of the model.{suggest(name, layers)}")
    compute_dtype: Any = strategy.compute_dtype
    device = devices.pop() if devices else torch.device("cpu")
    return Settings(
        model, model.forward, parameters, device, loss_fn, compute_dtype, tuple(strategy.opaque), tuple(strategy.cuts)
    )


def mesh_for(strategy: Strategy, world_size: int) -> Mesh:
    def divisors(number: int) -> str:
        return ", ".join(str(size) for size in range(2, number + 1) if number % size == 0) or "none"

    if world_size % strategy.pipeline:
        raise StrategyError(
            f"pipeline={strategy.pipeline} does not divide the {world_size} ranks. "
            f"Depths that do: {divisors(world_size)}."
        )
    data = world_size // strategy.pipeline
    shard = 1 if strategy.zero == 0 else strategy.shard_degree or data
    if data % shard:
        raise StrategyError(
            f"shard_degree={shard} does not divide the {data} data-parallel ranks. Degrees that do: {divisors(data)}."
        )
    return Mesh(data // shard, strategy.pipeline, shard)


def node_size_for(strategy: Strategy, mesh: Mesh, launched: int) -> int | None:
    """The node size of hierarchical collectives. `launched` is the number of ranks on this machine."""
    if not strategy.hierarchical:
        return None
    size = launched if strategy.hierarchical is True else strategy.hierarchical
    for axis in (Axis.REPLICA, Axis.SHARD):
        for first in (rank for rank in range(mesh.world_size) if mesh.coordinate(rank, axis) == 0):
            if 1 < len({rank // size for rank in mesh.group(first, axis)}) < mesh.size(axis):
                return size
    raise StrategyError(
        f"hierarchical={strategy.hierarchical} has no effect: with {mesh.world_size} ranks in nodes of {size}, no "
        f"group both spans nodes and has two ranks in one. Leave it out, or give the node size, as hierarchical=8."
    )


def _refuse_writes_through(ties: Sequence[Tie], capture: Capture) -> None:
    """Refuse a forward that writes to a tensor which shares a weight's memory.

    The graph takes tied tensors for separate ones, so the weight's readers would not see the write in its place.
    """
    targets = [owner(target) for node in capture.trace.graph.nodes for target in written(node)] if ties else []
    names = {target.meta["value"].name for target in targets if target.op == "placeholder"}
    for tie in ties:
        if tie.other in names:
            raise CaptureError(f"{tie}, and forward writes to {tie.other}. Make that edit in the training loop.")


class Compiler:
    """Makes the plans of one model. It needs no process group and no device.

    Unless it `refuses`, a plan may exceed `memory_limit`: a search wants to know by how much.
    """

    def __init__(
        self,
        settings: Settings,
        strategy: Strategy,
        mesh: Mesh,
        node_size: int | None = None,
        hardware: Hardware | None = None,
        choice: Any = None,
        refuses: bool = True,
    ) -> None:
        #: The memory that parameters share with other tensors.
        self.ties = find_ties(settings.model)
        if self.ties and mesh.pipeline > 1:
            raise StrategyError(
                f"{self.ties[0]}, and a pipeline's stages would each update their own copy. Keep one Parameter, "
                f"and transpose or detach it in forward; or leave pipeline out."
            )
        tied = {name for tie in self.ties for name in tie}
        parameters = {
            name: Parameter(name, tuple(p.shape), p.dtype, p.requires_grad, p.dtype, p.dtype, tied=name in tied)
            for name, p in settings.parameters.items()
        }
        buffers = {name: describe(Role.STATE, name, buffer) for name, buffer in settings.model.named_buffers()}
        self._names, self._weights, self._refuses = list(parameters), settings.parameters, refuses
        hardware = hardware or default_hardware(settings.device)
        self._blank = Plan(strategy, mesh, parameters, buffers, node_size=node_size, hardware=hardware, choice=choice)
        self._blank.staging, self.mesh = requested(strategy) if mesh.pipeline > 1 else None, mesh
        passes = pass_order(strategy.passes)
        split = [step.name for step in passes].index(_FIRST_AGREED)
        self._front, self._back = passes[:split], passes[split:]
        self._fronts: WeakKeyDictionary[Capture, Plan] = WeakKeyDictionary()
        self._admitted: WeakKeyDictionary[Capture, list[Load]] = WeakKeyDictionary()
        self._placed: Plan | None = None
        self.instruments: list[Instrument] = []

    @property
    def staging(self) -> Staging | None:
        return self._blank.staging

    def cut(self, capture: Capture) -> None:
        """Keep the stages and the schedule that were chosen for this capture, for all later ones."""
        if self.staging and not self.staging.settled:
            front = self._through_regions(capture)
            self._blank.staging = front.staging
            self._fronts = WeakKeyDictionary({capture: front})
            if self._placed and front.strategy.passes:  # plugins are held to the placement, which the cut has changed
                self.placement()

    def assign_owners_in(self, names: Sequence[str]) -> None:
        """Owners are assigned to these parameters first, in this order. Call it before `placement`."""
        blank = self._blank.parameters
        self._blank.parameters = {name: blank[name] for name in (*names, *blank)}
        self._fronts.clear()

    def placement(self) -> Plan:
        """The plan without a call: where the parameters live, and how weights and buffers are kept in line."""
        plan = self._blank.copy()
        run_passes(plan, self._front + self._back, self.instruments)
        self._placed = plan
        check_resting(plan)
        return plan

    def _front_plan(self, capture: Capture, staging: Staging | None) -> Plan:
        plan = self._blank.copy()
        plan.trace, plan.staging = capture.trace, staging
        _refuse_writes_through(self.ties, capture)
        for name, trainable in zip(self._names, capture.trainable):
            plan.parameters[name] = replace(plan.parameters[name], trainable=trainable)
        run_passes(plan, self._front, self.instruments)
        return plan

    def _through_regions(self, capture: Capture) -> Plan:
        if capture not in self._fronts:
            plan = self._front_plan(capture, self.staging)
            if plan.strategy.memory_limit:
                if self.staging and not self.staging.settled:
                    plan = fit_schedule(plan, self.staging, partial(self._front_plan, capture), self.dry_run)
                if self._refuses:
                    plan.order = within_limit(plan, self.dry_run)
            self._fronts[capture] = plan
        return self._fronts[capture]

    def admit(self, capture: Capture, sizes: Sizes) -> None:
        """Hold a call to `memory_limit`, if it may need more than earlier ones. `own_order` may then keep less."""
        if not (self._refuses and self._blank.strategy.memory_limit):
            return
        load = Load(sizes, capture.trace.trains and any(weight.grad is not None for weight in self._weights.values()))
        front = self._through_regions(capture)
        if capture not in self._admitted:
            self._admitted[capture] = [Load(capture.trace.example_sizes, False)]
        if not any(load.within(known) for known in self._admitted[capture]):
            front.order = refit(front, self.dry_run, load)
            self._admitted[capture] = [load, *(known for known in self._admitted[capture] if not known.within(load))]

    def outline(self, capture: Capture) -> Plan:
        """The plan as far as its regions."""
        return self._through_regions(capture).copy()

    def dry_run(self, plan: Plan) -> Plan:
        """Finish a plan that has its regions, only to cost it. Verifying it would take most of the time."""
        plan = plan.copy()
        for step in self._back:
            if step.name in plan.strategy.passes:
                run_passes(plan, [step])
            else:
                step.rewrite(plan)
        return plan

    def own_order(self, capture: Capture) -> Order:
        return self._through_regions(capture).order

    def plan(self, capture: Capture, order: Order, reduces: bool = True, accumulates: bool = False) -> Plan:
        plan = self._through_regions(capture).copy()
        plan.order, plan.reduces, plan.accumulates = order, reduces, accumulates
        run_passes(plan, self._back, self.instruments)
        if self._placed and plan.strategy.passes:
            hold_to_placement(plan, self._placed)
        return plan
