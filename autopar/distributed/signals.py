"""Tells whether code runs inside a signal handler, which may have interrupted anything."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from types import FrameType

from ..errors import UsageError


def refuse_in_signal_handler(doing: str) -> None:
    """Raise if called in a signal handler, before any other rank is involved: each was interrupted somewhere else."""
    if in_signal_handler():
        raise UsageError(
            f"{doing} cannot run in a signal handler: the signal may have come in the middle of a step, and at another "
            "point on each rank. Make `preemption = autopar.Preemption(model)` in place of the handler, and after each "
            "step save `if preemption.requested():`."
        )


def in_signal_handler() -> bool:
    """Whether a signal handler is on this thread's stack.

    Python keeps no flag for this, but a handler is a function that was given its caller's frame.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    # Before Python 3.13, reading a frame's variables keeps their values alive. So only the callees of frames that
    # something else refers to are read.
    counts = [sys.getrefcount(frame) for frame in frames]
    least = min(counts[1:], default=0)
    try:
        return any(count > least and _took_its_caller(callee) for callee, count in zip(frames, counts[1:]))
    finally:
        frames.clear()  # this frame is among them, and would keep the others' tensors until a collection


def _took_its_caller(frame: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names] + list(values.get(rest or "", ()))
    # A handler may begin with `del signum, frame`.
    deleted = [name for name in names if name not in values]
    return len(deleted) >= 2 or any(value is frame.f_back for value in given)
