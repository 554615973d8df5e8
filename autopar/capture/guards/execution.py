"""Reports the Python functions that start on this thread, and the exceptions that reach them."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ...errors import CaptureError

#: For the name of a Python module: whether its functions are of interest.
Wanted = Callable[[str | None], bool]
Started = Callable[[FrameType], None]
Raised = Callable[[FrameType, BaseException], None]


@contextlib.contextmanager
def _through_settrace(wanted: Wanted, started: Started, raised: Raised) -> Iterator[None]:
    def inside(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            raised(frame, argument[1])
        return inside

    def starting(frame: FrameType, event: str, argument: Any) -> Any:
        if not wanted(frame.f_globals.get("__name__")):
            return None
        frame.f_trace_lines = False
        started(frame)
        return inside

    before = sys.gettrace()
    sys.settrace(starting)
    try:
        yield
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def _through_monitoring(wanted: Wanted, started: Started, raised: Raised) -> Iterator[None]:
    monitoring: Any = vars(sys)["monitoring"]
    events, thread = monitoring.events, threading.get_ident()

    def starting(code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if not wanted(frame.f_globals.get("__name__")):
            return monitoring.DISABLE
        if threading.get_ident() == thread:
            started(frame)
        return None

    def raising(code: CodeType, offset: int, error: BaseException) -> None:
        frame = sys._getframe(1)
        if threading.get_ident() == thread and wanted(frame.f_globals.get("__name__")):
            raised(frame, error)

    # Debuggers, coverage and profilers have 0, 1 and 2 by convention.
    tool = next((tool for tool in (4, 3, 5) if monitoring.get_tool(tool) is None), None)
    if tool is None:
        raise CaptureError("Tracing needs one of the tool ids 3 to 5 of sys.monitoring, and all are taken.")
    monitoring.use_tool_id(tool, "autopar")
    try:
        monitoring.register_callback(tool, events.PY_START, starting)
        monitoring.register_callback(tool, events.RAISE, raising)
        monitoring.restart_events()  # an earlier holder of this id may have switched some off
        monitoring.set_events(tool, events.PY_START | events.RAISE)
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, events.PY_START, None)
        monitoring.register_callback(tool, events.RAISE, None)
        monitoring.free_tool_id(tool)


def _unobserved(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = sys.gettrace()
    sys.settrace(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(before)


def _directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


#: `observing(wanted, started, raised)` is a block in which the two are called. `at_full_speed(function, ...)` runs,
#: within it, code that is of no interest. `sys.monitoring`, from Python 3.12 on, does not slow such code down.
if sys.version_info >= (3, 12):
    observing, at_full_speed = _through_monitoring, _directly
else:
    observing, at_full_speed = _through_settrace, _unobserved
