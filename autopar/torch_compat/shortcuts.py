"""Spares torch's tracer work that it would repeat for every op, or whose result nobody reads.

These patches are only for speed, and know the insides of `SymNode`. A release that is not tested goes without them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode

from .patching import patched
from .releases import is_tested

#: What making a fake tensor asks of its sizes. None of them adds a guard.
_ARITHMETIC = ("add", "sub", "mul", "sym_max", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    """Make tracing on this thread faster."""
    with contextlib.ExitStack() as stack:
        if is_tested():
            stack.enter_context(patched(proxy_tensor, "_extract_tensor_metadata", lambda *_: None))
            for name in _ARITHMETIC + _COMPARISONS:
                stack.enter_context(patched(SymNode, name, _remembering(lazily=name in _COMPARISONS)))
            stack.enter_context(patched(SymNode, "expr", _quick_expression))
        yield


def _remembering(lazily: bool) -> Callable[..., Any]:
    """A cache for one operation. A model has few distinct sizes, and each op asks sympy about them dozens of times.

    With `lazily`, a result gets a node only once an op reads it. A long chain of such results would overflow the stack.
    """
    known: dict[Any, dict[str, Any]] = {}

    def remembered(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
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


def _quick_expression(simplified: Callable[[Any], Any], node: Any) -> Any:
    return simplified(node) if node.shape_env and node.shape_env.replacements else node._expr
