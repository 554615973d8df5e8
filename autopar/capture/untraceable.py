"""The exception that says why a module cannot be traced, and helpers that find the line at fault."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from .state import StateSource

_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")


class Untraceable(BaseException):
    """Raised when the modules at `paths` must run eagerly.

    It is no `Exception`, so that the model's own handlers let it pass.
    """

    def __init__(self, paths: Iterable[str], why: str, line: str, volatile: Iterable[StateSource] = ()) -> None:
        super().__init__(why)
        self.paths, self.why, self.line = set(paths), why, line
        self.volatile = set(volatile)  # state that eager code changes, and that traced code therefore may not read


def line_in(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line that belongs to the model rather than to torch or to us."""
    own = [f for f in frames if not f.filename.startswith(_FRAMEWORK) and not f.filename.endswith("contextlib.py")]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else "an unknown line"


def line_of(frame: FrameType | None) -> str:
    """The innermost line of the model that led to this frame."""
    return line_in(reversed(traceback.StackSummary.extract(traceback.walk_stack(frame), lookup_lines=False)))


def current_line() -> str:
    return line_of(inspect.currentframe())


def what_it_does(error: BaseException) -> str:
    """A phrase for messages that says what code is doing when it raises this error on fake tensors."""
    if any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape")):
        return "reads the values of a tensor"
    if "data pointer" in str(error):
        return "hands a tensor's address to a kernel that is no torch.library op"
    return f"raises {type(error).__name__}"


def first_line(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown line"
