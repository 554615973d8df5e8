"""Turns existing parameters, and what belongs to them, into sharded tensors."""

from __future__ import annotations

import gc
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...errors import UsageError
from ...ir.placement import Layout
from ...torch_compat.autograd import returns_gradient
from ...torch_compat.tensors import IS_PARAMETER, swap_contents, use_count
from ..hooks import accumulator_hooks, put_first
from .tensor import FORMER_CLASS, OWN_ATTRIBUTES, ShardedBase, ShardedTensor, ShardGroup


def convert(parameter: nn.Parameter, sharded: Tensor) -> None:
    """Make this very object the given tensor, so that modules and optimizers that hold it see the change.

    It keeps `requires_grad`, its attributes, its hooks and its gradient. Given a plain tensor, it becomes an ordinary
    parameter again. Collective only if it has a sharded gradient whose layout changes.
    """
    _release(parameter)
    gradient = parameter.grad
    new: Tensor
    if isinstance(sharded, ShardedTensor):
        new = ShardedTensor(sharded.local, sharded.placed, sharded.shard_group, sharded.unsharded_copy)
        new.__dict__[IS_PARAMETER] = True
        if type(parameter) not in (nn.Parameter, ShardedTensor):
            new.__dict__[FORMER_CLASS] = type(parameter)
        new.requires_grad_(parameter.requires_grad)
    else:
        new = nn.Parameter(sharded.detach(), parameter.requires_grad)
    kept = parameter.__dict__
    if isinstance(parameter, ShardedTensor):
        kept = {name: value for name, value in kept.items() if name not in OWN_ATTRIBUTES}
    swap_contents(parameter, new)
    parameter.__dict__, new.__dict__ = kept | new.__dict__, parameter.__dict__
    put_first(
        parameter, ShardGradient(sharded.placed, sharded.shard_group) if isinstance(sharded, ShardedTensor) else None
    )
    if gradient is not None and not gradient.is_meta:
        in_a_buffer = type(gradient) is Tensor and gradient.untyped_storage().nbytes() > gradient.nbytes
        parameter.grad = gradient if in_a_buffer else _laid_out_as(parameter, gradient)


def shard_state(optimizer: torch.optim.Optimizer) -> None:
    """Keep only this rank's part of state that is whole: made before conversion, or loaded from a plain process.

    Whole state gives the same steps, but costs its memory and a gather for each use. Needs no communication.
    """
    for parameter, state in optimizer.state.items():
        if type(parameter) is ShardedTensor and parameter.placed.shape:  # a scalar's state looks like a step count
            for name, value in state.items():
                if type(value) is Tensor and value.shape == parameter.placed.shape:
                    state[name] = _laid_out_as(parameter, value.to(parameter.device))


def _laid_out_as(parameter: Tensor, tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor) and isinstance(parameter, ShardedTensor) and tensor.placed == parameter.placed:
        return tensor
    whole = tensor.whole() if isinstance(tensor, ShardedBase) else tensor
    return parameter.like(parameter.part_of(whole).clone()) if isinstance(parameter, ShardedTensor) else whole


def _release(parameter: Any) -> None:
    """Raise if an autograd graph, a view or a hook on its gradient's node still depends on the old tensor."""
    if use_count(parameter) == 1:
        return
    # A graph that saved no values, as after its backward, holds only the node that accumulates the gradient.
    node = torch.autograd.graph.get_gradient_edge(parameter).node if parameter.requires_grad else None
    allowed = 1 if node is None else 2
    if use_count(parameter) > allowed:
        gc.collect()
    if use_count(parameter) > allowed:
        _refuse_graph()
    if any(accumulator_hooks(parameter)):
        raise UsageError(
            "A parameter that is about to be sharded has a hook on its AccumulateGrad node, which would be lost. "
            "Use the parameter's own register_hook or register_post_accumulate_grad_hook."
        )
    if node is not None:
        node.register_prehook(_refuse_graph)


def _refuse_graph(*_: Any) -> NoReturn:
    raise UsageError(
        "A parameter cannot be sharded or made whole while an autograd graph or a view still uses it. "
        "Finish the backward pass first, or delete the outputs and views that were computed from the model."
    )


@dataclass(frozen=True)
class ShardGradient:
    """Averages and shards a gradient that arrives whole, from a use outside the compiled forward."""

    placed: Layout
    shard_group: ShardGroup

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or type(gradient) is ShardedTensor or returns_gradient():
            return None
        whole = gradient.whole() if isinstance(gradient, ShardedBase) else gradient.detach()
        whole = whole.to_dense().clone(memory_format=torch.contiguous_format)
        self.shard_group.average(whole, self.shard_group.ledger.identify(self.placed, whole))
        part = self.placed.part(whole, self.shard_group.rank).clone(memory_format=torch.contiguous_format)
        return ShardedTensor(part.cpu() if self.placed.on_host else part, self.placed, self.shard_group)
