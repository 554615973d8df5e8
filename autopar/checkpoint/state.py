"""What a model, its optimizers and this process hold, by the names under which it is stored."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import CheckpointError
from ..runtime.engine import Engine
from ..torch_compat.tensors import inner_tensors
from .group import listed

Optimizers = Optimizer | Sequence[Optimizer] | None


def plain_name(name: str) -> str:
    """An entry's name without what `torch.compile` on a submodule has added to it."""
    return name.replace("._orig_mod.", ".")


@dataclass(frozen=True)
class ModelState:
    """A model's `state_dict`, split into its weights and its other entries."""

    weights: dict[str, Tensor]  # the model's own parameters and buffers; tied names have the same object
    others: dict[str, Any]  # what `get_extra_state` and hooks add to its `state_dict`
    names: dict[int, str]  # each parameter's first name, by identity
    device: torch.device
    left_out: list[str]  # the frozen, quantised weights that are not stored
    own_names: dict[str, str]  # what the model calls each entry

    @staticmethod
    def of(model: nn.Module, engine: Engine | None, rename: Callable[[str], str] = plain_name) -> ModelState:
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        entries = model.state_dict(keep_vars=True)
        own_names = {rename(name): name for name in entries}
        entries = dict(zip(own_names, entries.values(), strict=True))
        # No file format holds a wrapper of several tensors. It is frozen, and comes from the base model.
        foreign = engine.captures.settings.foreign.values() if engine else ()
        wrappers = {id(parameter) for parameter in foreign if inner_tensors(parameter) is not None}
        left_out = [name for name, value in entries.items() if id(value) in wrappers]
        entries = {name: value for name, value in entries.items() if id(value) not in wrappers}
        weights = {name: value for name, value in entries.items() if id(value) in own}
        if empty := [name for name, tensor in weights.items() if tensor.is_meta or nn.parameter.is_lazy(tensor)]:
            raise CheckpointError(
                f"These weights have no memory yet: {listed(empty, 3)}.\nA model that was built on the meta device "
                "gets it from autopar.compile (for pipeline or tensor, with example=), and a lazy module from its "
                "first call."
            )
        # Inside `unsharded` the model shows other objects than the optimizer holds.
        parameters = [*model.named_parameters(), *(engine.weights.parameters.items() if engine else ())]
        device = parameters[0][1].device if parameters else torch.device("cpu")
        others = {name: value for name, value in entries.items() if name not in weights}
        names = {id(parameter): rename(name) for name, parameter in parameters}
        return ModelState(weights, others, names, device, left_out, own_names)

    @property
    def buffers(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.weights.items() if id(tensor) not in self.names}

    def groups_of(self, optimizer: Optimizer) -> list[dict[str, Tensor]]:
        """The parameters of each of an optimizer's groups."""
        for index, group in enumerate(optimizer.param_groups):
            if strangers := [tuple(p.shape) for p in group["params"] if id(p) not in self.names]:
                raise CheckpointError(
                    f"Group {index} of the optimizer holds a parameter of shape {strangers[0]} that is not the "
                    "model's, so it has no name.\nPass the optimizer of this model, and make each parameter that it "
                    "trains an attribute of the model."
                )
        return [{self.names[id(p)]: p for p in group["params"]} for group in optimizer.param_groups]


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    found: list[Any] = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    for optimizer in found:
        if optimizers is not None and not hasattr(optimizer, "param_groups"):
            raise CheckpointError(
                f"The third argument is an optimizer or a list of them, not a {type(optimizer).__name__}. "
                "Other state goes in extra=."
            )
    return [] if optimizers is None else found


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside wrappers such as accelerate's."""
    inner = vars(optimizer).get("optimizer")
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        kind, key, *rest = numpy.random.get_state()
        state["numpy"] = (kind, key.tolist(), *rest)  # so that a process without NumPy can read the rest
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
