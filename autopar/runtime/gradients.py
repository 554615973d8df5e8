"""Hands gradients to autograd, and keeps track of those that are not reduced yet."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..torch_compat.autograd import after_backward, passed_over
from .fabric import Fabric
from .sharded import Mirror, ShardedTensor


@dataclass
class _Pending:
    """A sharded parameter's whole, unreduced gradient. It stands and falls with `.grad`, which `zero_grad` can see."""

    total: Tensor
    marker: weakref.ref[ShardedTensor]
    writes: int = 0


class Gradients:
    """Plain parameters accumulate in `.grad`, as under DDP; sharded ones, beside it."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], fabric: Fabric) -> None:
        self._parameters, self._fabric = parameters, fabric
        self._pending: dict[str, _Pending] = {}
        self._local: set[str] = set()  # plain parameters whose `.grad` holds a term of this rank's alone
        self._hooked: set[str] = set()
        self._delivered: dict[str, Tensor] = {}
        self._deliveries: Counter[str] = Counter()

    def watch_plain_parameters(self) -> None:
        """Notice gradients that reach a plain parameter from outside the compiled forward, and so are not averaged."""
        if self._fabric.mesh.world_size > 1 and self._fabric.mesh.pipeline == 1:  # a pipeline's are soon sharded
            for name, parameter in self._parameters.items():
                if name not in self._hooked and parameter.requires_grad and not isinstance(parameter, ShardedTensor):
                    self._hooked.add(name)
                    parameter.register_hook(functools.partial(_on_arrival, weakref.ref(self), name))

    def arrived(self, name: str, gradient: Tensor | None) -> None:
        # Holding on to what was delivered keeps autograd from adding to it in place.
        delivered, count = self._delivered.pop(name, None), self._deliveries.pop(name, 0)
        if gradient is not None and (delivered is None or count > 1 or delivered.data_ptr() != gradient.data_ptr()):
            self._local.add(name)

    def unreduced(self) -> list[str]:
        """The parameters that have a gradient of this rank's alone."""
        for name, pending in list(self._pending.items()):
            marker = self._parameters[name].grad
            mirror = marker.mirror if isinstance(marker, ShardedTensor) and marker is pending.marker() else None
            if mirror is None or (mirror.writes != pending.writes and mirror.zeroed):
                del self._pending[name]
            elif mirror.writes != pending.writes:
                del self._pending[name]
                raise UsageError(
                    f"The gradient of {name} was edited between no_sync steps, when it is not yet in `.grad`. "
                    f"Edit it after the last backward, or use zero=2, which reduces in every step."
                )
        self._local = {name for name in self._local if self._parameters[name].grad is not None}
        return [*self._pending, *self._local]

    def take(self, names: Collection[str], reducing: bool) -> dict[str, Tensor | None]:
        """The totals that a backward adds to. Call `unreduced` first."""
        totals: dict[str, Tensor | None] = dict.fromkeys(names)
        for name in self._accumulated(names):
            if name in self._pending:
                totals[name] = self._pending.pop(name).total
            elif reducing and name in self._local:
                self._local.remove(name)
                totals[name], self._parameters[name].grad = self._parameters[name].grad, None
        return totals

    def _accumulated(self, names: Collection[str]) -> list[str]:
        """Those whose `.grad` the running backward adds to."""
        skipped = passed_over()
        return [name for name in names if id(p := self._parameters[name]) not in skipped and p.requires_grad]

    def keep(self, totals: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        """Hold unreduced gradients. Returns those that autograd accumulates."""
        gradients = {name: total for name, total in totals.items() if total is not None}
        for name in self._accumulated(gradients):
            parameter = self._parameters[name]
            if isinstance(parameter, ShardedTensor):
                if parameter.grad is None:
                    parameter.grad = parameter.like(torch.zeros_like(parameter.local))
                assert isinstance(parameter.grad, ShardedTensor)
                self._pending[name] = _Pending(gradients.pop(name), weakref.ref(parameter.grad))
        after_backward(self._mark)
        return gradients

    def _mark(self) -> None:
        """Only now has autograd added what other terms of the loss contribute to the markers."""
        for pending in self._pending.values():
            if (marker := pending.marker()) is not None:
                marker.mirror, pending.writes = Mirror(), 0

    def deliver(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Reduced gradients, in the form that their parameters have."""
        gradients = {}
        for name, part in parts.items():
            parameter = self._parameters[name]
            if isinstance(parameter, ShardedTensor):
                gradients[name] = ShardedTensor(part.view(parameter.local.shape), parameter.placed, self._fabric)
            else:
                gradients[name] = part.view(parameter.shape)
                if self._hooked:
                    self._delivered[name] = gradients[name]
                    self._deliveries[name] += 1
        if self._hooked:
            after_backward(self._average_strays)
        return gradients

    def _average_strays(self) -> None:
        """Averaging `.grad` again leaves its averaged part as it is, and averages the rest."""
        self._delivered.clear()
        self._deliveries.clear()
        local = set(self.unreduced())
        flags = sum(1 << index for index, name in enumerate(self._parameters) if name in local)
        flags = self._fabric.watch.agree("the end of backward", flags=flags).result()
        self._local.clear()
        for index, parameter in enumerate(self._parameters.values()) if flags else ():
            if flags >> index & 1:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._fabric.average(parameter.grad)

    def refuse_unreduced(self, stepping: Collection[int]) -> None:
        for name in self.unreduced():
            gradient = self._parameters[name].grad
            if id(self._parameters[name]) in stepping and (name in self._pending or gradient.any()):  # type: ignore[union-attr]
                raise UsageError(
                    f"The optimizer is about to step on a gradient of {name} that ranks have not averaged. Either the "
                    f"last backward ran under no_sync, or its loss did not go through the compiled model's forward."
                )


def _on_arrival(reference: weakref.ref[Gradients], name: str, gradient: Tensor | None) -> None:
    if gradients := reference():
        gradients.arrived(name, gradient)
