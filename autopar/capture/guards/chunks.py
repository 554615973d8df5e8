"""Lets a loop over the chunks of a symbolic size fix only their number, where Python's `range` would fix the size."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType
from typing import Any

import torch

from ...torch_compat.symbols import example_of


@functools.lru_cache(maxsize=4096)
def only_calls_range(code: CodeType) -> bool:
    """Whether a function does nothing with the name `range` but call it, so that any function may stand for it."""
    uses = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL" and each.argval == "range")
    return all((each.arg or 0) & 1 for each in uses)  # that bit prepares a call


def chunk_range(*bounds: Any) -> range:
    """Python's `range`. If a `for` loop is all that sees it, it may have another `stop` for the same numbers."""
    caller = sys._getframe(1)
    if [type(bound) for bound in bounds] == [int, torch.SymInt, int] and _is_looped_over(caller.f_code, caller.f_lasti):
        start, stop, step = bounds
        count = len(range(start, example_of(stop), step)) if step > 1 else 0
        if count and start + (count - 1) * step < stop <= start + count * step:  # these comparisons become guards
            return range(start, start + count * step, step)
    return range(*bounds)


def _is_looped_over(code: CodeType, offset: int) -> bool:
    """Whether the result of the call at this offset goes straight to a loop."""
    later = (each.opname for each in dis.get_instructions(code) if each.offset > offset)
    return next(later, None) == "GET_ITER"
