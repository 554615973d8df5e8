"""Keeps Python's garbage collector from slowing down tracing and planning."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collect less often. Millions of objects live on, and walking them again and again takes a third of the time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and 1_000_000, 100, 100)
    try:
        yield
    finally:
        gc.set_threshold(*before)
