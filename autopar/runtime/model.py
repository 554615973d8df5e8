"""What `compile` puts on the model, and the ways to step outside it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from ..capture.state import Slot, substituted
from ..errors import UsageError
from ..torch_compat.modules import parameters_of
from .engine import Engine
from .initialise import Initialiser
from .recorder import Activity
from .sharded import ShardedTensor


class CompiledForward:
    """Stands in for the model's `forward`, with its signature: libraries choose arguments by it."""

    def __init__(self, engine: Engine, initialiser: Initialiser, own: Any) -> None:
        self.engine, self.initialiser = engine, initialiser
        self.own = own  # the instance's own `forward` attribute, if it had one
        self.running = False
        forward = engine.captures.settings.forward
        functools.update_wrapper(self, forward, updated=())
        self.__signature__ = inspect.signature(forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.running or self.engine.unsharded:  # the model calls itself, or the script kept `model.forward`
            return self.engine.captures.settings.forward(*args, **kwargs)
        self.initialiser.require_values()
        self.running, self.engine.comm_context.ledger.initialising = True, False
        try:
            with self.engine.comm_context.recorder.span("call", "the model", Activity.CALL):
                return self.engine.forward(args, kwargs)
        finally:
            self.running = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.engine.syncing = self.engine.syncing, False
        try:
            yield
        finally:
            self.engine.syncing = before

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError(
            "Cannot copy or pickle a compiled model. Copy it before autopar.compile, or inside "
            "`with autopar.unsharded(model):`, where it is an ordinary model."
        )


def install(model: nn.Module, engine: Engine, initialiser: Initialiser) -> None:
    forward = CompiledForward(engine, initialiser, vars(model).get("forward"))
    vars(model).update(forward=forward, no_sync=forward.no_sync)


class _Away:
    """Marks a model that is inside `unsharded`. Its copies are ordinary models."""

    def __init__(self, forward: CompiledForward) -> None:
        self.__self__ = forward

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def __reduce__(self) -> Any:
        return functools.partial, (contextlib.nullcontext,)


def find_forward(model: Any) -> CompiledForward | None:
    """Return the model's `CompiledForward`, if any. It is found through `no_sync`, as libraries wrap `forward`."""
    forward = getattr(vars(model).get("no_sync"), "__self__", None) if isinstance(model, nn.Module) else None
    return forward if isinstance(forward, CompiledForward) else None


def forward_of(model: Any) -> CompiledForward:
    if forward := find_forward(model):
        return forward
    raise UsageError(f"This {type(model).__name__} is not compiled. Pass the model that autopar.compile returned.")


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[nn.Module]:
    forward = forward_of(model)
    engine, weights = forward.engine, forward.engine.weights
    if engine.unsharded:
        yield model
        return
    with engine.collectively(), torch.inference_mode(False):
        # Forwards in the block bypass the engine, so buffers that are due to follow rank 0 do that now.
        engine.buffers.follow(engine.control.check_equal("unsharded", flags=engine.buffers.flags()).result())
        weights.edits.compare("unsharded")
        engine.refresh()
        wholes = {
            name: nn.Parameter(weights.lend(name), parameter.requires_grad)
            for name, parameter in weights.parameters.items()
            if isinstance(parameter, ShardedTensor)
        }
    by_identity = {id(weights.parameters[name]): whole for name, whole in wholes.items()}
    slots = [
        (Slot(parameters_of(module), name), by_identity[id(parameter)])
        for module in model.modules()
        for name, parameter in parameters_of(module).items()
        if id(parameter) in by_identity
    ]
    outer = vars(model).pop("forward")
    vars(model).update({"no_sync": _Away(forward)} | ({"forward": forward.own} if forward.own else {}))
    engine.unsharded = True
    try:
        with substituted(slots):
            yield model
    finally:
        engine.unsharded = False
        vars(model).update(forward=outer, no_sync=forward.no_sync)
        for name, whole in wholes.items():
            weights.parameters[name].requires_grad_(whole.requires_grad)
            weights.restore(name, whole.detach())
    with engine.collectively():
        engine.refresh()
