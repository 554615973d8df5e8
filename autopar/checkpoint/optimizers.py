"""Stored optimizer state, as a `state_dict` for an optimizer whose parameters may lie anywhere."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..ir.boxes import whole_box
from ..runtime.sharded import ShardedTensor
from .group import listed
from .manifest import SavedOptimizer
from .selection import held_by_rank
from .sources import Checkpoint
from .state import ModelState, innermost


def mismatches(saved: SavedOptimizer, optimizer: Optimizer, model: ModelState) -> list[str]:
    kind, groups = type(innermost(optimizer)).__name__, model.groups_of(optimizer)
    ours, theirs = [n for group in groups for n in group], [n for names, _ in saved.groups for n in names]
    problems = [f"The optimizer is {kind}, and the saved one is {saved.kind}."] if kind != saved.kind else []
    if missing := sorted(set(ours) - set(theirs)):
        problems.append(f"Missing from the saved optimizer: {listed(missing)}.")
    if unexpected := sorted(set(theirs) - set(ours)):
        problems.append(f"Unexpected in the saved optimizer: {listed(unexpected)}.")
    if not missing and not unexpected and [set(group) for group in groups] != [set(g) for g, _ in saved.groups]:
        problems.append("The optimizer's parameters are grouped differently from the saved one's.")
    return problems


def read_state_dict(source: Checkpoint, saved: SavedOptimizer, optimizer: Optimizer, model: ModelState) -> Any:
    def whole(key: str, kind: str) -> Tensor:
        return source.tensor(key).to(model.device if kind == model.device.type else "cpu")

    def like(parameter: Tensor, key: str, kind: str) -> Tensor:
        spec = source.specs[key]
        if not spec.shape or spec.shape != parameter.shape:  # a step count, or a factor
            return whole(key, kind)
        if isinstance(parameter, ShardedTensor):
            local = torch.empty_like(parameter.local, dtype=spec.dtype)
            source.fill(key, held_by_rank(parameter), local)
            return parameter.like(local)
        tensor = torch.empty_like(parameter, dtype=spec.dtype)  # fused kernels need its strides
        source.fill(key, whole_box(spec.shape), tensor)
        return tensor

    result = source.value(saved.rest, whole) | {"param_groups": []}
    homes = {name: index for index, (names, _) in enumerate(saved.groups) for name in names}
    first = 0
    for index, (group, parameters) in enumerate(zip(optimizer.param_groups, model.groups_of(optimizer))):
        origins = {homes[name] for name in parameters if name in homes} if parameters else {index}
        options = {}
        if len(origins) == 1 and (origin := origins.pop()) < len(saved.groups):
            options = source.value(saved.groups[origin][1], whole)
        result["param_groups"].append(group | options | {"params": list(range(first, first + len(parameters)))})
        for number, (name, parameter) in enumerate(parameters.items(), first):
            if name in saved.state:
                result["state"][number] = source.value(saved.state[name], functools.partial(like, parameter))
        first += len(parameters)
    return result


def undoing(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that undoes a later `load_state_dict`, which makes new containers and leaves the old ones."""
    inner = innermost(optimizer)
    return functools.partial(vars(inner).update, state=inner.state, param_groups=inner.param_groups)


def install(source: Checkpoint, state_dict: Any, optimizer: Optimizer, model: ModelState) -> None:
    with warnings.catch_warnings():  # the lines below choose the dtypes that torch warns of
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts", FutureWarning)
        optimizer.load_state_dict(state_dict)
    # Torch has cast the state to its parameter's dtype, which is right only if that has changed since the save.
    for number, (name, parameter) in enumerate(item for group in model.groups_of(optimizer) for item in group.items()):
        if name in source.weights and source.specs[source.weights[name]].dtype == parameter.dtype:
            for key, value in state_dict["state"].get(number, {}).items():
                cast = optimizer.state[parameter].get(key)
                if key != "step" and isinstance(value, Tensor) and isinstance(cast, Tensor):
                    optimizer.state[parameter][key] = cast if cast.dtype == value.dtype else value.to(cast.device)
