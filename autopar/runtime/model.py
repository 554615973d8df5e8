"""What `compile` puts on the model, and the ways to step outside it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from ..capture.state import Slot, substituted
from ..errors import UsageError
from ..torch_compat.distributed import running_ddp
from ..torch_compat.dynamo import hidden_from_dynamo, unwrapped
from ..torch_compat.modules import parameters_of
from .additions import OrdinaryCopies, WithWholeWeights
from .engine import Engine
from .inductor import require_compiler
from .initialise import Initialiser
from .recorder import Activity
from .sharded import ShardedTensor


class CompiledForward:
    """Stands in for the model's `forward`, with its signature: libraries choose arguments by it."""

    def __init__(self, engine: Engine, initialiser: Initialiser) -> None:
        self.engine, self.initialiser = engine, initialiser
        #: The attributes that the model has been given, and the instance's own that they have replaced.
        self.added: dict[str, Any] = {}
        self.replaced: dict[str, Any] = {}
        self.running = self._warned_of_ddp = False
        self._call_without_dynamo = hidden_from_dynamo(self._call)
        forward = engine.captures.settings.forward
        functools.update_wrapper(self, forward, updated=())
        self.__signature__ = inspect.signature(forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_without_dynamo(args, kwargs, torch.compiler.is_dynamo_compiling())

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], under_dynamo: bool) -> Any:
        engine = self.engine
        if self.running or engine.unsharded:  # the model calls itself, or the script kept `model.forward`
            return engine.captures.settings.forward(*args, **kwargs)
        self.initialiser.require_values()
        if under_dynamo and not engine.captures.settings.fuses:
            require_compiler(engine.comm_context.device)
            engine.captures.change("torch.compile was applied", fuses=True)
        self._warn_of_ddp()
        self.running, engine.comm_context.ledger.initialising = True, False
        try:
            with engine.comm_context.recorder.span("call", "the model", Activity.CALL):
                return engine.forward(args, kwargs)
        finally:
            self.running = False

    def _warn_of_ddp(self) -> None:
        if self._warned_of_ddp or (ddp := running_ddp()) is None:
            return
        self._warned_of_ddp = True
        own = {id(parameter) for parameter in self.engine.weights.parameters.values() if parameter.requires_grad}
        if not own.isdisjoint(map(id, ddp.parameters())):
            warnings.warn(
                "This compiled model is wrapped in DistributedDataParallel, which holds whole gradients and "
                "all-reduces them again after autopar has. Leave the wrapper out. For Accelerate, Lightning and "
                "Fabric, use the classes in autopar.integrations.",
                RuntimeWarning,
                stacklevel=2,
            )

    def add(self, name: str, value: Any) -> None:
        """Give the model an attribute, which it lacks inside `unsharded` and in its copies."""
        attributes = vars(self.engine.model)
        if name in attributes and name not in self.added:
            self.replaced[name] = attributes[name]
        attributes[name] = self.added[name] = value

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.engine.syncing = self.engine.syncing, False
        try:
            yield
        finally:
            self.engine.syncing = before

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError(
            "Cannot copy or pickle this compiled model. Copy it before autopar.compile, or inside "
            "`with autopar.unsharded(model):`, where it is an ordinary model."
        )


def install(model: nn.Module, engine: Engine, initialiser: Initialiser) -> None:
    forward = CompiledForward(engine, initialiser)
    forward.add("forward", forward)
    forward.add("no_sync", forward.no_sync)
    forward.add("__reduce_ex__", OrdinaryCopies(model, forward.added, forward.replaced))
    if not hasattr(model, "join"):
        forward.add("join", engine.join.block)
    if callable(save := getattr(type(model), "save_pretrained", None)) and "save_pretrained" not in vars(model):
        forward.add("save_pretrained", WithWholeWeights(save.__get__(model), functools.partial(_at_hand, forward)))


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
    forward = getattr(vars(unwrapped(model)).get("no_sync"), "__self__", None) if isinstance(model, nn.Module) else None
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
        engine.follow_buffers("unsharded")
        weights.edits.compare("unsharded")
        engine.refresh()
        wholes = {
            name: parameter.as_parameter(weights.lend(name))
            for name, parameter in weights.parameters.items()
            if isinstance(parameter, ShardedTensor)
        }
    try:
        with _ordinary(forward, wholes):
            yield model
    finally:
        for name, whole in wholes.items():
            weights.parameters[name].requires_grad_(whole.requires_grad)
            weights.restore(name, whole.detach())
    with engine.collectively():
        engine.refresh()


def reading(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Like `unsharded`, for code that edits no weight. It needs no other rank where each has whole weights."""
    forward = forward_of(model)
    if forward.engine.unsharded or not forward.engine.weights.are_whole_everywhere():
        return unsharded(model)
    forward.engine.refresh()
    return _at_hand(forward)


def _at_hand(forward: CompiledForward) -> contextlib.AbstractContextManager[Any]:
    """A block in which the model is an ordinary one, if this rank has all its weights whole."""
    wholes = {}
    for name, parameter in forward.engine.weights.parameters.items():
        if isinstance(parameter, ShardedTensor):
            if (whole := parameter.fresh()) is None:
                return contextlib.nullcontext()
            with torch.inference_mode(False):
                wholes[name] = parameter.as_parameter(whole)
    return contextlib.nullcontext() if forward.engine.unsharded else _ordinary(forward, wholes)


@contextlib.contextmanager
def _ordinary(forward: CompiledForward, wholes: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """A block in which the model has these weights in place of its sharded ones, and nothing that `compile` added."""
    engine, attributes = forward.engine, vars(forward.engine.model)
    by_identity = {id(engine.weights.parameters[name]): whole for name, whole in wholes.items()}
    slots = [
        (Slot(parameters_of(module), name), by_identity[id(parameter)])
        for module in engine.model.modules()
        for name, parameter in parameters_of(module).items()
        if id(parameter) in by_identity
    ]
    outer = {
        name: attributes.pop(name) for name in forward.added if name in attributes
    }  # libraries may have wrapped them
    attributes.update(forward.replaced, no_sync=_Away(forward))
    engine.unsharded = True
    try:
        with substituted(slots):
            yield
    finally:
        engine.unsharded = False
        attributes.update(outer)
