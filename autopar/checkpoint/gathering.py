"""`state_dict`: whole, plain tensors on rank 0's host."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..distributed.signals import refuse_in_signal_handler
from ..runtime.sharded import ShardedTensor
from ..torch_compat.dynamo import unwrapped
from .group import engine_of, require_values
from .state import Optimizers, as_list, plain_name

T = TypeVar("T")


def state_dict(model: nn.Module, optimizer: Optimizers = None) -> dict[str, Any]:
    """Return a copy of the model's `state_dict` in whole, plain host tensors, for `torch.save`. Every rank calls this.

    With an optimizer, or a list of them, the result has the keys "model" and "optimizer". It is empty on all ranks but
    rank 0. Only that rank needs room for it, and a device only for one tensor at a time.
    """
    refuse_in_signal_handler("autopar.state_dict")
    model, optimizers = unwrapped(model), as_list(optimizer)
    engine = engine_of(model)
    require_values(model)
    state = model.state_dict(keep_vars=True)  # so that tied weights stay one tensor
    for name in list(state):
        state[plain_name(name)] = state.pop(name)
    if optimizer is not None:
        states = [each.state_dict() for each in optimizers]
        state = {"model": state, "optimizer": states if isinstance(optimizer, list | tuple) else states[0]}
    if engine is None:
        return gathered(state, keep=True)
    with engine.collectively():
        engine.steps.refuse_unfinished()
        engine.weights.edits.compare("autopar.state_dict")
        state = gathered(state, keep=engine.comm_context.rank == 0)
    return {} if engine.comm_context.rank else state


def gathered(tree: T, keep: bool) -> T:
    """Collective: copy nested dicts, lists and tuples, with each tensor whole and on the host.

    A rank that need not `keep` the result only takes part in the gathers, and has empty tensors in it.
    """
    copies: dict[int, Tensor] = {}

    def on_host(tensor: Tensor) -> Tensor:
        identity = id(tensor.local if isinstance(tensor, ShardedTensor) else tensor)
        if identity not in copies:
            whole = tensor.whole() if isinstance(tensor, ShardedTensor) else tensor.detach()
            copies[identity] = whole.to("cpu", copy=True) if keep else torch.empty(0, device="cpu")
        return copies[identity]

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return on_host(value)
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        if isinstance(value, dict):
            result = copy.copy(value)  # a module's `state_dict` has attributes
            for key, item in value.items():
                result[key] = visit(item)
            return result
        return value

    with torch.inference_mode(False), torch.no_grad():
        result: T = visit(tree)
    return result
