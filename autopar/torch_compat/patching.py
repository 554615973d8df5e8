"""Replaces a function of torch for a while, for one thread only."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

#: Torch's tracer patches `nn.Module` for the whole process, so only one thread can trace at a time anyway.
_PATCHING = threading.RLock()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make this thread call `replacement(original, ...)` in place of a function, a method or a property's getter.

    Other threads reach the original, and so does code that has kept the patched function after the block.
    """
    with _PATCHING, patched_unlocked(owner, name, replacement):
        yield


@contextlib.contextmanager
def patched_unlocked(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """The same without the tracer's lock, for a function that no trace patches."""
    found, thread = getattr(owner, name), threading.get_ident()
    original = found.fget if isinstance(found, property) else found
    assert callable(original)

    @functools.wraps(original)
    def switch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    try:
        with mock.patch.object(owner, name, property(switch) if isinstance(found, property) else switch):
            yield
    finally:
        thread = -1
