"""What a joined rank does for each event."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...capture import Call
from ...capture.structure import flatten, unflatten
from ...errors import UsageError
from ..header import Header
from ..randomness import RandomState
from ..sharded import ShardedTensor
from ..sharded.unaveraged import Unaveraged
from .events import Codec, Event, operator_named

if TYPE_CHECKING:
    from ..engine import Engine


class Follower:
    """Repeats the others' calls on this rank's last batch, with no gradient, and their updates on its own parts."""

    def __init__(self, engine: Engine, last: Call | None) -> None:
        self._engine, self._last, self._device = engine, last, engine.comm_context.device
        self._codec = Codec(engine.weights.parameters, self._device)
        self._outputs: dict[int, list[Tensor]] = {}  # by the number of their call

    def drop_own_gradients(self) -> None:
        """Forget what `no_sync` has left on this rank, which DDP would never average."""
        for name in self._engine.gradients.unreduced():
            parameter = self._engine.weights.parameters[name]
            parameter.grad = parameter.grad.terms.reduced if isinstance(parameter.grad, Unaveraged) else None

    def catch_up(self, event: Event) -> None:
        """Drop the gradients and the calls that the others have dropped. Of a whole gradient, this rank's is zero."""
        held = self._engine.gradients.named(event["held"])
        for name, parameter in self._engine.weights.parameters.items():
            if name not in held or not isinstance(parameter, ShardedTensor):
                parameter.grad = None
        self._outputs = {number: outputs for number, outputs in self._outputs.items() if number in event["alive"]}

    def follow(self, event: Event) -> None:
        match event["kind"]:
            case "forward":
                self._forward(event)
            case "backward":
                self._backward(event["call"])
            case "step":
                optimizer = self._engine.steps.optimizer(event["optimizer"], self._engine.weights.parameters.values())
                self._step(optimizer, *self._codec.decode(event["settings"]))
            case "operator":
                args, kwargs = self._codec.decode(event["operands"])
                with torch.no_grad():
                    operator_named(event["name"])(*args, **kwargs)

    def _forward(self, event: Event) -> None:
        engine, random, call = self._engine, RandomState(self._device), self._call(event["arguments"])
        modes, syncing = {module: module.training for module in engine.model.modules()}, engine.syncing
        if engine.model.training != event["training"]:
            engine.model.train(event["training"])
        engine.syncing = event["syncing"]
        try:
            with call.mode._replace(grad=event["grad"]).entered(self._device.type):
                outputs = flatten(engine.forward(call.args, call.kwargs))[0]
        finally:
            engine.syncing = syncing
            random.restore()
            for module, training in modes.items():
                module.training = training
        self._outputs[event["call"]] = [output for output in outputs if output.requires_grad]

    def _call(self, description: str) -> Call:
        """This rank's last call, cut off from its autograd graph. If it has made none: another rank's, on zeros."""
        if (call := self._last) is None:
            blank = Call.of((), {}, self._engine.weights.parameters, self._device.type)
            call = self._last = Header(self._device).stand_in(description, blank)
            for tensor in call.tensors:
                tensor.detach().zero_()
        tensors = [tensor.detach().requires_grad_() if tensor.requires_grad else tensor for tensor in call.tensors]
        args, kwargs = unflatten(tensors, call.structure)
        return replace(call, args=args, kwargs=kwargs)

    def _backward(self, number: int) -> None:
        if number not in self._outputs:
            raise UsageError("This rank left model.join() between a forward and its backward. Leave after backward.")
        _Nothing.apply(*self._outputs[number]).backward(retain_graph=True)

    def _step(self, optimizer: Any, groups: list[dict[str, Any]], scaling: dict[str, Any]) -> None:
        own = [dict(group) for group in optimizer.param_groups]
        for group, settings in zip(optimizer.param_groups, groups, strict=True):
            group.update(settings)
        vars(optimizer).update(scaling)
        optimizer.step()
        for name in scaling:
            delattr(optimizer, name)
        for group, settings in zip(optimizer.param_groups, own):
            group.update(settings)


class _Nothing(torch.autograd.Function):
    """A loss that gives its operands no gradient, not even zeros."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
