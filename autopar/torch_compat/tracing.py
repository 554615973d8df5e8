"""Fake tensors, symbolic sizes and the tracer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

__all__ = ["FakeTensorMode", "enable_python_dispatcher"]


def named_source(name: str) -> Source:
    """What a `ShapeEnv` wants to know about where a symbol comes from."""
    from torch._dynamo.source import ConstantSource  # importing dynamo takes a second

    return ConstantSource(name)


def pretend_compiling() -> contextlib.AbstractContextManager[object]:
    """Make libraries take the paths that they keep for `torch.compile`, which do not look at tensors' values."""
    return patch.object(torch.compiler, "_is_compiling_flag", True)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Compute on real tensors in the middle of a trace."""
    with (
        disable_proxy_modes_tracing(),
        unset_fake_temporarily(),
        no_python_dispatcher(),
        patch.object(torch.compiler, "_is_compiling_flag", False),
    ):
        yield


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
