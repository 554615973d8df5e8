"""Checks a model and a strategy against each other and against the number of ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..capture import Settings
from ..capture.quantised import find_foreign
from ..capture.tracing.origins import find_layers
from ..capture.tracing.subject import is_sparse
from ..cost.hardware import Hardware
from ..errors import StrategyError, UsageError
from ..ir import Mesh
from ..strategy import Strategy
from ..strategy.options import AutoStrategy, suggest
from ..torch_compat.dynamo import asks_for_inductor, unwrapped
from .refusals import refuse_offload


def settings_for(model: nn.Module, strategy: Strategy, loss_fn: Callable[[Any, Any], Any] | None) -> Settings:
    """The settings for capturing a model. Checks that the model is one that autopar can train under this strategy."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"autopar compiles a torch.nn.Module, not a {type(model).__name__}.")
    fuses, model = asks_for_inductor(model) or asks_for_inductor(unwrapped(model)), unwrapped(model)
    parameters = dict(model.named_parameters())
    if not parameters:
        raise UsageError("The model has no parameters, so there is nothing to train.")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} belongs to a lazy module. Run the model once before autopar.compile.")
    foreign = find_foreign(parameters)
    if not (parameters := {name: parameter for name, parameter in parameters.items() if name not in foreign}):
        raise UsageError("All of the model's parameters are quantised and frozen. Add adapters to train.")
    devices = {parameter.device for parameter in parameters.values() if not parameter.is_meta}
    if len(devices) > 1:
        raise UsageError(
            f"The parameters lie on {sorted(map(str, devices))}. Move the model to this rank's one device."
        )
    modules = dict(model.named_modules())
    for field, names in (("cuts", strategy.cuts), ("opaque", strategy.opaque)):
        for name in names:
            if name not in modules:
                raise StrategyError(f"{field} names {name!r}, which is no module of the model.{suggest(name, modules)}")
    layers = find_layers(modules) | set(strategy.cuts) if strategy.recompute_layers else set()
    for name in set(strategy.recompute_layers) - layers:
        raise StrategyError(f"recompute_layers names {name!r}, which is no layer of the model.{suggest(name, layers)}")
    compute_dtype: Any = strategy.compute_dtype
    device = devices.pop() if devices else torch.device("cpu")
    opaque, cuts, outputs = map(tuple, (strategy.opaque, strategy.cuts, strategy.outputs))
    if isinstance(strategy, AutoStrategy) and strategy.outputs_wait_for_pipeline:
        outputs = ()
    tables = {id(module.weight) for module in modules.values() if is_sparse(module)}
    sparse = frozenset(name for name, parameter in parameters.items() if id(parameter) in tables)
    return Settings(
        model,
        model.forward,
        parameters,
        device,
        loss_fn,
        compute_dtype,
        opaque,
        cuts,
        outputs,
        sparse=sparse,
        fuses=fuses,
        foreign=foreign,
    )


def settings_to_plan(
    model: nn.Module, strategy: Strategy, loss_fn: Any, world_size: int, hardware: Hardware
) -> Settings:
    """The settings for a plan that will not run. Refuses what cannot work before the slow capture."""
    settings = settings_for(model, strategy, loss_fn)
    mesh_for(strategy, world_size)
    refuse_offload(strategy, hardware.device)
    return replace(settings, stands_in=settings.device.type == "cpu" and hardware.device != "cpu")


def mesh_for(strategy: Strategy, world_size: int) -> Mesh:
    def divisors(number: int) -> str:
        return ", ".join(str(size) for size in range(2, number + 1) if number % size == 0) or "none"

    groups, what = world_size, "ranks"
    for field in ("tensor", "context"):
        if groups % (degree := getattr(strategy, field)):
            raise StrategyError(
                f"{field}={degree} does not divide the {groups} {what}. Degrees that do: {divisors(groups)}."
            )
        if degree > 1:
            groups, what = groups // degree, f"groups of {field}={degree} {what}"
    if groups % strategy.pipeline:
        raise StrategyError(
            f"pipeline={strategy.pipeline} does not divide the {groups} {what}. Depths that do: {divisors(groups)}."
        )
    data = groups * strategy.context // strategy.pipeline
    if (ranks := data * strategy.tensor) % strategy.expert:
        where = " at each place in the pipeline" * (strategy.pipeline > 1)
        raise StrategyError(
            f"expert={strategy.expert} does not divide the {ranks} ranks{where}. Degrees that do: {divisors(ranks)}."
        )
    least = strategy.context if strategy.pipeline > 1 else 1  # a context group's ranks hold one stage
    for_experts = strategy.expert // math.gcd(strategy.expert, strategy.tensor)
    shard = math.lcm(least, for_experts) if strategy.zero == 0 else strategy.shard_degree or data
    if data % shard:
        raise StrategyError(
            f"shard_degree={shard} does not divide the {data} data-parallel ranks. Degrees that do: {divisors(data)}."
        )
    if shard % least:
        raise StrategyError(
            f"shard_degree={shard} counts the ranks of a context group too, and in a pipeline must take in whole "
            f"groups. Make it a multiple of context={least}, or leave it out."
        )
    if shard % for_experts:
        raise StrategyError(
            f"The ranks that share out a model must hold all its experts, and with shard_degree={shard} they cannot "
            f"make up groups of expert={strategy.expert}. Make it a multiple of {for_experts}, or leave it out."
        )
    return Mesh(data // shard, strategy.pipeline, shard, strategy.tensor, strategy.context, strategy.expert)


def node_size_for(strategy: Strategy, mesh: Mesh, launched: int) -> int | None:
    """The node size of hierarchical collectives. `launched` is the number of ranks on this machine."""
    if not strategy.hierarchical:
        return None
    size = launched if strategy.hierarchical is True else strategy.hierarchical
    for axis in mesh.data_axes:
        for first in (rank for rank in range(mesh.world_size) if mesh.coordinate(rank, axis) == 0):
            if 1 < len({rank // size for rank in mesh.group(first, axis)}) < mesh.size(axis):
                return size
    raise StrategyError(
        f"hierarchical={strategy.hierarchical} has no effect: with {mesh.world_size} ranks in nodes of {size}, no "
        f"group both spans nodes and has two ranks in one. Leave it out, or give the node size, as hierarchical=8."
    )
