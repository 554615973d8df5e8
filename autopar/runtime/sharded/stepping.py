"""Runs the step of one of torch's elementwise optimizers on this rank's parts, as plain tensors.

Unless it is fused, such a step makes about ten operator calls for each parameter, and a call on a sharded tensor costs
several times as much as one on a plain tensor.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, optim

from ...torch_compat.tensors import pytree
from .calls import describe
from .ledger import Ledger
from .tensor import ShardedTensor

#: Once their state exists, these update it and the weight in place, each element from that element alone.
_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.SGD),
)
_COUNTERS = ("step", "mu_product")
#: How the ledger knows such a step: as an operator that reads and writes lists of tensors.
_STEP = dataclasses.replace(describe(torch.ops.aten._foreach_add_.List), name="step", code=0)


def on_parts(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Return what the optimizer's `step` should get for `self`: a stand-in if it can have one, or else itself."""
    if type(optimizer) not in _ELEMENTWISE or all(group.get("fused") for group in optimizer.param_groups):
        return optimizer
    base: type = type(optimizer)
    stand_in: optim.Optimizer = _stand_in_class(base)(optimizer)
    return stand_in


@functools.cache
def _stand_in_class(base: type) -> type:
    return type(base.__name__, (_StandIn, base), {})


class _StandIn:
    """An optimizer for one step, whose parameters and state are plain aliases of the parts.

    It makes them when the step first asks, since the script's own hooks may yet change gradients and rates.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        vars(self).update(vars(optimizer), _optimizer=optimizer, state=_State(optimizer.state))
        del vars(self)["param_groups"]

    @functools.cached_property
    def param_groups(self) -> list[dict[str, Any]]:
        optimizer, state = vars(self)["_optimizer"], vars(self)["state"]
        return [group | {"params": _aliases(optimizer, group, state)} for group in optimizer.param_groups]


class _State(dict[Tensor, Any]):
    """The aliases' state. For a parameter without an alias, it is the optimizer's own."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __missing__(self, parameter: Tensor) -> Any:
        return self._own[parameter]


def _aliases(optimizer: optim.Optimizer, group: dict[str, Any], states: _State) -> list[Tensor]:
    """A group's parameters, with an alias in place of each that can have one. Those count as written."""
    if group.get("fused") or group.get("differentiable"):
        return list(group["params"])
    # These bring tensors of the device into the step, which offloaded parts can meet only as sharded tensors.
    uses_device = group.get("capturable") or any(
        isinstance(x, Tensor) and not x.is_cpu for x in pytree.tree_leaves({**group, "params": None})
    )
    first_state = ("momentum_buffer" if group["momentum"] else None) if type(optimizer) is optim.SGD else "step"
    found: list[Tensor] = []
    operands: dict[Ledger, list[Any]] = {}
    for parameter in group["params"]:
        state = optimizer.state.get(parameter, {})
        if (
            (first_state and first_state not in state)
            or not _is_laid_out_alike(parameter, state)
            or (uses_device and parameter.placed.on_host)
        ):
            found.append(parameter)
            continue
        alias = parameter.settled().detach()
        alias.grad = parameter.grad.settled()
        states[alias] = {name: value if name in _COUNTERS else value.settled() for name, value in state.items()}
        found.append(alias)
        # Reading a device's counter would wait for the device.
        values = [value.item() if name in _COUNTERS and value.is_cpu else value for name, value in state.items()]
        shared = [value for value in values if type(value) is not Tensor]
        operands.setdefault(parameter.shard_group.ledger, []).append([parameter, parameter.grad, *shared])
    options = [group[name] for name in sorted(optimizer.defaults.keys() & group.keys())]
    for ledger, rows in operands.items():
        ledger.enter(_STEP, [rows, *options])
        torch.autograd.graph.increment_version([row[0] for row in rows])
        for row in rows:
            if row[0].unsharded_copy is not None:
                row[0].unsharded_copy.record()
    return found


def _is_laid_out_alike(parameter: Any, state: dict[str, Any]) -> bool:
    if type(parameter) is not ShardedTensor or parameter.lent is not None:
        return False
    if not all(type(state[name]) is Tensor for name in _COUNTERS if name in state):
        return False
    placed, others = parameter.placed, [parameter.grad, *(state[name] for name in state if name not in _COUNTERS)]
    return all(type(other) is ShardedTensor and (other.placed is placed or other.placed == placed) for other in others)
