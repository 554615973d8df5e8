"""Symbolic sizes, and the environment that records what code assumes of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import sympy
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ..errors import PassError

SYMBOLIC = (SymInt, SymFloat, SymBool)


def example_of(number: Any) -> Any:
    """The value that a symbolic number has in the call that is traced."""
    hint = number.node.hint
    return hint if hint is None else number.node.pytype(hint)


def expression_of(number: Any) -> Any:
    """The sympy expression of a `SymInt`, a `SymFloat` or a `SymBool`."""
    return number.node.expr


def symbols_of(number: Any) -> Symbols:
    """The environment that a symbolic number belongs to."""
    environment: Symbols = number.node.shape_env
    return environment


def _source(name: str) -> Any:
    from torch._dynamo.source import ConstantSource  # importing dynamo takes a second

    return ConstantSource(name)


class Symbols(ShapeEnv):
    """The symbols of one trace or one kernel."""

    _sealed = False

    def __deepcopy__(self, memo: Any) -> Symbols:
        """Return this same environment.

        Otherwise `copy.deepcopy` of a size would copy its environment too, whose guards nobody would check.
        """
        return self

    def dimension(self, name: str, example: int) -> tuple[sympy.Symbol, Any]:
        """A new symbol for a size of 2 or more, and the `SymInt` that stands for it."""
        source = _source(name)
        with self._open():
            symbol: Any = self.create_symbol(example, source, DimDynamic.DYNAMIC)
            return symbol, self.create_symintnode(symbol, hint=example, source=source)

    def number(self, name: str, example: int) -> Any:
        """A `SymInt` that shares its symbol with the other sizes of this value."""
        source = _source(name)
        symbol = self.create_symbol(example, source, DimDynamic.DUCK, positive=example > 0 or None)
        return self.create_symintnode(symbol, hint=example, source=source)

    def layout(self, name: str, example: Tensor, varying: Sequence[bool]) -> tuple[Any, Any]:
        """A tensor's shape and strides, with shared symbols for the dimensions that vary."""
        context: Any = StatelessSymbolicContext([DimDynamic.DUCK if flag else DimDynamic.STATIC for flag in varying])
        return self.create_symbolic_sizes_strides_storage_offset(example, _source(name), symbolic_context=context)[:2]

    def conditions(self) -> list[Any]:
        """All that has been assumed of the symbols so far."""
        deferred = (check.expr for checks in self.deferred_runtime_asserts.values() for check in checks)
        return [*(guard.expr for guard in self.guards), *deferred]

    def conditions_since(self, count: int) -> list[Any]:
        """The conditions of the branches that code has taken, after the first `count`."""
        return [guard.expr for guard in self.guards[count:]]

    def seal(self) -> None:
        """Accept no more guards, since the conditions have been read.

        Questions about strides and broadcasting are then answered for the example, and leave no mark. To turn a
        symbol into a number is an error.
        """
        self._sealed = True

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._sealed:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        if isinstance(orig_expr, sympy.Expr) and orig_expr.free_symbols:
            raise PassError(
                f"A pass fixes the size {orig_expr} at the example's value, but the graph must hold for other values "
                f"too. Keep sizes symbolic: do not call int() or len() on them."
            )
        with self.suppress_guards():
            return super().evaluate_expr(orig_expr, *args, **kwargs)

    @contextlib.contextmanager
    def _open(self) -> Any:
        sealed, self._sealed = self._sealed, False
        try:
            yield
        finally:
            self._sealed = sealed
