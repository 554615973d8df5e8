"""Refuses to train on from what an uneven `join` block would have left different between DDP's ranks.

Under DDP a rank that has run out keeps the optimizer state and the gradients that it had then. Sharded ones are one
tensor for all ranks, so they cannot be both that rank's and the others'.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import UsageError
from ...torch_compat.tensors import version_of
from ..sharded import ShardedTensor

_WAY_OUT = "Put one join around all the training, give all ranks equally many batches, or train with zero=0."


class Aftermath:
    """What ranks have missed since they joined. Every rank keeps the same record."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self._missed: set[Optimizer] = set()
        self._states: WeakKeyDictionary[Optimizer, Any] = WeakKeyDictionary()
        self._versions: dict[str, tuple[int, int]] = {}  # of the gradients that outlasted a block, with their ids

    def miss_step(self, optimizer: Optimizer) -> None:
        """Note a step that a rank has joined before."""
        self._missed.add(optimizer)

    def end_block(self, accumulating: bool) -> None:
        """Note the end of an uneven block. `accumulating` says that a rank left it between a backward and a step."""
        for optimizer in self._missed:
            values = (value for state in optimizer.state.values() for value in state.values())
            if any(isinstance(value, ShardedTensor) for value in values):
                self._states[optimizer] = optimizer.state  # `load_state_dict` replaces it
        self._missed.clear()
        for name, parameter in self._parameters.items() if accumulating else ():
            if isinstance(parameter, ShardedTensor) and parameter.requires_grad:
                if parameter.grad is None:  # so that it shows whether the script clears it
                    parameter.grad = parameter.like(torch.zeros_like(parameter.local))
                self._versions[name] = _stamp(parameter.grad)

    def refuse_gradients(self) -> None:
        """Raise if the script has not cleared the gradients that outlasted a block."""
        versions, self._versions = self._versions, {}
        for name, stamp in versions.items():
            if (gradient := self._parameters[name].grad) is not None and _stamp(gradient) == stamp:
                raise UsageError(
                    f"A rank left model.join() in the middle of an accumulation, so under DDP each rank would now have "
                    f"another gradient of {name}. Call zero_grad() after the block, or train with zero=0."
                )

    def refuse_state(self, optimizer: Optimizer) -> None:
        if self._states.get(optimizer) is optimizer.state:
            raise UsageError(
                f"A rank missed steps in an earlier model.join(). Under DDP its {type(optimizer).__name__} would now "
                f"have older state than the others', and the ranks' weights would drift apart. {_WAY_OUT}"
            )


def _stamp(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), version_of(gradient)
