"""Puts a function of the tracer between a model's code and torch, on this thread.

Each takes `handle(original, ...)`, which is called with the intercepted function and its arguments.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import checkpoint

from .patching import patched, patched_unlocked

Handler = Callable[..., Any]


def module_calls(handle: Handler) -> AbstractContextManager[None]:
    """Intercept each call of a module, hooks included. A public hook could not skip the module."""
    return patched(nn.Module, "_call_impl", handle)


def module_writes(handle: Handler) -> AbstractContextManager[None]:
    """Intercept each assignment to a module's attribute."""
    return patched(nn.Module, "__setattr__", handle)


def module_reads(handle: Handler) -> AbstractContextManager[None]:
    """Intercept each read of a module's attribute."""
    return patched(nn.Module, "__getattribute__", handle)


def list_conversions(handle: Handler) -> AbstractContextManager[None]:
    """Intercept `Tensor.tolist`, which reads a tensor's values without running an operator."""
    return patched(Tensor, "tolist", handle)


def deep_copies(handle: Handler) -> AbstractContextManager[None]:
    """Intercept `copy.deepcopy` of a tensor, which asks for an address that a fake tensor does not have."""
    return patched(Tensor, "__deepcopy__", handle)


def compiling_questions(handle: Handler) -> AbstractContextManager[None]:
    """Intercept `torch.compiler.is_compiling`. Where it is true, libraries do not look at tensors' values."""
    importlib.import_module("torch._dynamo")  # it keeps tables of torch's functions, which must hold the real one
    return patched(torch.compiler, "is_compiling", handle)


@contextlib.contextmanager
def collectives(before: Callable[[Any], None]) -> Iterator[None]:
    """Call `before` with the group of each collective. Every function for one calls such a method."""

    def handle(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        before(group)
        return original(group, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in list(vars(dist.ProcessGroup)):
            if name.lstrip("_").startswith(("all", "barrier", "broadcast", "gather", "reduce", "scatter")):
                stack.enter_context(patched_unlocked(dist.ProcessGroup, name, handle))
        yield


class CheckpointOptions(NamedTuple):
    """The options of a call of `torch.utils.checkpoint` that can change its numbers."""

    keeps_random_state: bool
    has_contexts: bool = False  # other than those of selective checkpointing, which only choose what is saved


@contextlib.contextmanager
def checkpoints(
    wanted: Callable[[], bool],
    region: Callable[[CheckpointOptions], AbstractContextManager[None]],
    run_reentrant: Handler = operator.call,
) -> Iterator[None]:
    """While `wanted()`, run what `torch.utils.checkpoint` is given just once, inside `region(options)`.

    A reentrant checkpoint's function is called through `run_reentrant(function, *args)`.
    """

    def once(options: CheckpointOptions) -> Iterator[None]:
        with region(options):
            yield

    def generator(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not wanted():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()
        inert = (contextlib.nullcontext, checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
        has_contexts = not all(isinstance(context, inert) for context in given.arguments["context_fn"]())
        return once(CheckpointOptions(given.arguments["preserve_rng_state"], has_contexts))

    def reentrant(original: Any, function: Callable[..., Any], keeps_random_state: bool, *args: Any) -> Any:
        if not wanted():
            return original(function, keeps_random_state, *args)
        # Autograd sees only the arguments of a reentrant checkpoint, and none of the weights inside.
        connected = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
        with region(CheckpointOptions(keeps_random_state)), torch.set_grad_enabled(connected):
            return run_reentrant(function, *args)

    older = "_checkpoint_without_reentrant_generator"
    name = f"{older}_impl" if hasattr(checkpoint, f"{older}_impl") else older  # since torch 2.14
    with patched(checkpoint, name, generator), patched(checkpoint.CheckpointFunction, "apply", reentrant):
        yield
