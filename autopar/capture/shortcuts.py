"""Spares torch's tracer work that it would repeat for every op, or whose result nobody reads."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode

#: What making a fake tensor asks of its sizes. None of them adds a guard.
_ARITHMETIC = ("add", "sub", "mul", "sym_max", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None))
        for name in _ARITHMETIC + _COMPARISONS:
            operation = _remembering(getattr(SymNode, name), lazily=name in _COMPARISONS)
            stack.enter_context(patch.object(SymNode, name, operation))
        stack.enter_context(patch.object(SymNode, "expr", _quick_expression(vars(SymNode)["expr"].fget)))
        yield


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Nearly all that a trace allocates stays alive, so each collection would walk it in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _remembering(operation: Callable[[Any, Any], Any], lazily: bool) -> Callable[[Any, Any], Any]:
    """A model has few distinct sizes, and sympy is asked the same about them dozens of times for each op.

    With `lazily`, a result gets a node only once an op reads it. A long chain of such results would overflow the stack.
    """
    known: dict[Any, dict[str, Any]] = {}

    def remembered(left: Any, right: Any) -> Any:
        if type(right) is not SymNode or proxy_tensor.get_proxy_mode():  # which records it, then asks again
            with proxy_tensor.maybe_enable_thunkify() if lazily else contextlib.nullcontext():
                return operation(left, right)
        key = (id(left.shape_env), left._expr, left.pytype, right._expr, right.pytype)
        if key not in known:
            known[key] = dict(vars(operation(left, right)))
        result = object.__new__(SymNode)  # the tracer tells numbers apart by identity
        vars(result).update(known[key])
        return result

    return remembered


def _quick_expression(simplified: Callable[[Any], Any]) -> property:
    return property(lambda node: simplified(node) if node.shape_env and node.shape_env.replacements else node._expr)
