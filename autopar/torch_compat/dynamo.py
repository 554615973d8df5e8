"""Reads what a script has given to `torch.compile`, and keeps Dynamo out of autopar's way.

Importing Dynamo takes seconds, so nothing here does that before it must.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

#: The attribute in which `Module.compile` keeps its function, and the one in which a wrapper keeps Dynamo's settings.
COMPILED_CALL, SETTINGS = "_compiled_call_impl", "dynamo_ctx"

T = TypeVar("T")


def unwrapped(module: T) -> T:
    """The module inside the wrapper that `torch.compile` returns, or else the module itself."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    while frames and isinstance(module, frames.OptimizedModule):
        module = module._orig_mod
    return module


def asks_for_inductor(module: nn.Module) -> bool:
    """Whether the script has given this module or its `forward` to `torch.compile`, with Inductor as the backend."""
    return any(_backend_of(function) == "inductor" for function in (vars(module).get(COMPILED_CALL), module.forward))


def _backend_of(function: Any) -> str | None:
    """The name of the backend that compiles a function, or the one inside its decorators. None if there is none."""
    while hasattr(function, "get_compiler_config"):
        function = getattr(function, "__func__", function)
        closure = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        backend: Any = closure.get("callback")
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        if backend:
            return getattr(backend, "compiler_name", "")
        function = getattr(function, "__wrapped__", None)
    return None


def remove_dynamo(module: nn.Module) -> None:
    """Make a wrapper, or a module that `Module.compile` has changed, simply call the module."""
    vars(module).pop(COMPILED_CALL, None)
    if (inner := unwrapped(module)) is not module:
        vars(module)["forward"] = inner.__call__
        remove_dynamo(inner)


@contextlib.contextmanager
def ignoring_dynamo() -> Iterator[None]:
    """A block in which compiled functions run as they are written.

    One that Dynamo meets under a dispatch mode is not compiled then, or ever after.
    """
    from torch._dynamo import config

    with torch.compiler.set_stance("force_eager"), config.patch(error_on_nested_fx_trace=False):
        yield


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make Dynamo end its graph at this function, and leave it and all that it calls alone."""
    reason = "autopar compiles this model itself. Leave fullgraph out, or call torch.compile before autopar.compile."
    hidden: Callable[..., Any] = torch.compiler.disable(function, reason=reason)
    return hidden


def is_block_mask(value: Any) -> bool:
    """Whether this is a mask of `flex_attention`, which holds Python functions and whatever those refer to."""
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, getattr(flex, "BlockMask", ()))
