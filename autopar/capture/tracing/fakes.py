"""The fake tensors that stand for a call's operands, and the conditions that tracing puts on their shapes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from ...ir.aten import Dimension
from ...ir.region import compute_size
from ...ir.values import Role, Size, Sizes, Value, describe, size_of
from ...torch_compat.symbols import Symbols
from ...torch_compat.tensors import storage_id
from ...torch_compat.tracing import FakeMode, faking, is_fake
from ..call import Call, TensorKind
from ..integers import integers, symbol_sign
from ..state import lend_attributes
from .subject import Subject

Shapes = tuple[tuple[int, ...], ...]
#: Says why a trace does not hold for some sizes, if it does not.
Assumption = Callable[[Sizes], str | None]


@dataclass
class ShapeGuard:
    """The input shapes for which a trace holds.

    If integer arguments are symbols, their magnitudes follow the inputs' shapes as one more shape.
    """

    dimensions: list[tuple[int | sympy.Symbol, ...]]
    conditions: list[Any]
    assumptions: list[Assumption]
    #: The module whose code made each condition.
    authors: dict[Any, str]
    #: Whether the symbol for an integer argument can have only one value.
    fixes_an_integer: bool
    _seen: dict[Shapes, Sizes | None] = field(default_factory=dict)

    def sizes(self, shapes: Shapes) -> Sizes | None:
        """What each symbol stands for in these shapes, or None if the trace does not hold for them."""
        if shapes not in self._seen:
            if len(self._seen) > 4096:
                self._seen.clear()
            self._seen[shapes] = None if self.failure(shapes) else self._bind(shapes)
        return self._seen[shapes]

    def _bind(self, shapes: Shapes) -> dict[sympy.Symbol, int]:
        pairs = (pair for traced, shape in zip(self.dimensions, shapes) for pair in zip(traced, shape))
        return {symbol: size for symbol, size in pairs if not isinstance(symbol, int)}

    def culprits(self, shapes: Shapes) -> set[str]:
        """The modules whose conditions these shapes break."""
        numbers = {symbol: sympy.Integer(size) for symbol, size in self._bind(shapes).items()}
        return {path for condition, path in self.authors.items() if not condition.xreplace(numbers)}

    def failure(self, shapes: Shapes) -> str | None:
        bound: dict[Any, int] = self._bind(shapes)
        for index, (traced, shape) in enumerate(zip(self.dimensions, shapes)):
            if any(bound.get(want, want) != size for want, size in zip(traced, shape)):
                shown = tuple(bound.get(size, size) for size in traced)
                return f"input {index} has shape {shape}, not {shown}"
        numbers = {symbol: sympy.Integer(size) for symbol, size in bound.items()}
        for condition in self.conditions:
            if not condition.xreplace(numbers):
                return f"the shapes {shapes} break the condition {condition}"
        for assumption in self.assumptions:
            if reason := assumption(bound):
                return f"{reason} at the shapes {shapes}"
        return None


def deep_copy(original: Callable[..., Tensor], tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """`copy.deepcopy` of a fake tensor, as a clone where that is the same. Otherwise it raises, and runs eagerly.

    A deep copy also makes a new leaf, copies attributes, and keeps the memory that copied tensors share.
    """
    if is_fake(tensor) and not tensor.requires_grad and tensor.is_contiguous():
        memory, clone = ("storage", storage_id(tensor)), tensor.clone()
        if memory not in memo and vars(tensor).keys() <= vars(clone).keys():
            memo[memory] = tensor
            return clone
    if is_fake(tensor):  # some releases of torch would copy its storage, which no graph records
        raise RuntimeError("a deep copy of this tensor cannot be traced")
    return original(tensor, memo)


class Fakes:
    """The fake weights, buffers and inputs of one trace, and the symbols for their sizes.

    With `symbolic`, every dimension of an input is a symbol, unless it is 0 or 1. So are the integer arguments at the
    positions in `lifted`.
    """

    def __init__(self, subject: Subject, call: Call, symbolic: bool, lifted: tuple[int, ...] = ()) -> None:
        self._symbolic = symbolic
        self._rows = next((shape[0] for shape in call.shapes if shape), 0) if subject.settings.splits else 0
        self._shape_env = (
            Symbols(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
            if symbolic or lifted or self._rows > 1
            else None
        )
        self.mode = FakeMode(self._shape_env)
        self.assumptions: list[Assumption] = []
        self._authors: dict[Any, str] = {}
        self._attributed = 0
        self._numbers: dict[sympy.Symbol, torch.SymInt] = {}
        self._dimensions: dict[sympy.Symbol, Dimension] = {}
        self._device = subject.device
        with self.mode, torch.inference_mode(False):
            self.weights: dict[str, Tensor] = {}
            for (name, real), trainable in zip(subject.settings.parameters.items(), call.trainable):
                dtype = subject.compute_dtype if subject.compute_dtype and real.is_floating_point() else real.dtype
                self.weights[name] = nn.Parameter(torch.empty(real.shape, dtype=dtype, device=self._device), trainable)
                lend_attributes(real, self.weights[name])
            self.state = {
                name: self._fake(TensorKind.of(real), real.shape)
                for name, real in subject.real_state.items()
                if not isinstance(real, nn.Parameter) and subject.names_of(name)[0] == name
            }
            for name, fake in self.state.items():
                lend_attributes(subject.real_state[name], fake)
            shapes = [[self._size(i, d, size) for d, size in enumerate(shape)] for i, shape in enumerate(call.shapes)]
            self._traced_shapes = [tuple(map(size_of, shape)) for shape in shapes]
            self.inputs = list(map(self._fake, call.kinds, shapes))
            for tensor, fake in zip(call.tensors, self.inputs):
                lend_attributes(tensor, fake)
        values = integers(call.structure)
        #: What stands for each lifted integer, by its position: a symbol, or its negative.
        self.integers = {position: self._integer(position, values[position]) for position in lifted}
        self.integer_symbols = tuple(symbol for size in self.integers.values() for symbol in size.free_symbols)
        self._traced_shapes += [self.integer_symbols] if lifted else []
        named: dict[Role, dict[str, Any]] = {
            Role.SIZE: {symbol.name: number for symbol, number in self._numbers.items()},
            Role.WEIGHT: self.weights,
            Role.STATE: self.state,
            Role.INPUT: {str(index): tensor for index, tensor in enumerate(self.inputs)},
        }
        self.operands: dict[Value, Any] = {
            describe(role, name, fake): fake for role, fakes in named.items() for name, fake in fakes.items()
        }

    def active(self) -> contextlib.AbstractContextManager[None]:
        """A block in which new tensors are fake."""
        return faking(self.mode)

    def _fake(self, kind: TensorKind, shape: Any) -> Tensor:
        device = self._device if kind.device.type == "meta" else kind.device
        tensor = torch.empty(shape, dtype=kind.dtype, device=device, memory_format=kind.layout)
        return tensor.requires_grad_(kind.requires_grad)

    def _size(self, index: int, dim: int, size: int) -> int | torch.SymInt:
        if self._shape_env is None or size < 2 or not (self._symbolic or (dim, size) == (0, self._rows)):
            return size
        for symbol, known in self._dimensions.items():
            if dim == known.dim == 0 and size == known.example:  # inputs with equally many rows share one batch
                return self._numbers[symbol]
        name = ("batch", "length")[dim] if index == 0 and dim < 2 else f"input{index}_dim{dim}"
        symbol, number = self._shape_env.dimension(name, size)
        self._numbers[symbol], self._dimensions[symbol] = number, Dimension(name, index, dim, size)
        return number

    def _integer(self, position: int, value: int) -> sympy.Expr:
        assert self._shape_env
        symbol, number = self._shape_env.dimension(name := f"integer{position}", abs(value))
        self._numbers[symbol], self._dimensions[symbol] = number, Dimension(name, -1, -1, abs(value))
        return symbol_sign(value) * symbol

    @property
    def symbols(self) -> dict[sympy.Symbol, Dimension]:
        return dict(self._dimensions)

    @property
    def rows(self) -> sympy.Symbol | None:
        """The symbol for the rows that a pipeline may split: the first dimension of the first input that has one."""
        return next((s for s, d in self._dimensions.items() if (d.dim, d.example) == (0, self._rows)), None)

    @property
    def example_sizes(self) -> Sizes:
        """The example's size for each symbol that tracing has not yet found equal to something else."""
        return {s: d.example for s, d in self._dimensions.items() if size_of(self._numbers[s]) == s}

    def symbolic(self, size: Size) -> Any:
        """An expression as a traced number."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size.is_Symbol:
            return self._numbers[size]
        return compute_size(size, self._numbers.__getitem__, lambda function, *operands: function(*operands))

    def attribute_conditions(self, path: str) -> None:
        """Note that the module at `path` made the conditions that are new since the last call."""
        if self._shape_env:
            new = self._shape_env.conditions_since(self._attributed)
            self._authors |= dict.fromkeys(new, path)
            self._attributed += len(new)

    def equate_factors(self) -> None:
        """Make one symbol of two that tracing has found equal as factors, as in `rows * a == rows * b`.

        torch solves such a condition for its largest symbol, and learns nothing if that is the common one.
        """
        for condition in self._shape_env.conditions() if self._shape_env else ():
            is_equation = isinstance(condition, sympy.Eq) and isinstance(condition.lhs, sympy.Expr)
            if is_equation and (difference := condition.lhs - condition.rhs).is_polynomial():
                factors = [each for each in sympy.Mul.make_args(sympy.factor(difference)) if not each.is_nonzero]
                pair = list(factors[0].free_symbols & self._numbers.keys()) if len(factors) == 1 else []
                if len(pair) == 2 and factors[0] in (pair[0] - pair[1], pair[1] - pair[0]):
                    first, second = (self._numbers[symbol] for symbol in sorted(pair, key=str))
                    bool(first == second)  # it leaves a guard

    def guard(self) -> ShapeGuard:
        """What tracing has assumed of the shapes. Nothing more can be assumed afterwards."""
        conditions: list[Any] = []
        if self._shape_env:
            conditions += self._shape_env.conditions()
            conditions += [sympy.Eq(symbol, size_of(number)) for symbol, number in self._numbers.items()]
            conditions += [sympy.Ge(symbol, 2) for symbol in self._numbers]
            # `int(n * 0.1 * 3)` left an equation, which sympy may round otherwise than Python for another `n`.
            rounded = [each for each in conditions if isinstance(each, sympy.Eq) and each.has(sympy.Float)]
            pinned = {symbol for each in rounded for symbol in each.free_symbols}
            conditions += [sympy.Eq(symbol, self._dimensions[symbol].example) for symbol in sorted(pinned, key=str)]
            self._shape_env.seal()
        conditions = list(dict.fromkeys(conditions))
        comparisons = {each for condition in conditions for each in condition.atoms(sympy.Rel) if _is_folded(each)}
        example = {symbol: dimension.example for symbol, dimension in self._dimensions.items()}
        ties: list[Assumption] = [functools.partial(_near_tie, comparison, example) for comparison in comparisons]
        fixed = {each.lhs for each in conditions if isinstance(each, sympy.Eq) and each.rhs.is_number}
        fixes_an_integer = not fixed.isdisjoint(self.integer_symbols)
        return ShapeGuard(self._traced_shapes, conditions, self.assumptions + ties, self._authors, fixes_an_integer)


def _is_folded(comparison: Any) -> bool:
    """Whether sympy may have regrouped the floats in a comparison, as it makes `0.3 * n` of `n * 0.1 * 3`."""
    return any(term.has(sympy.Float) for term in comparison.atoms(sympy.Add, sympy.Mul))


def _near_tie(comparison: Any, example: Sizes, sizes: Sizes) -> str | None:
    """Refuse the sizes, other than the example's, at which rounding may decide a comparison."""
    if all(sizes[symbol] == example[symbol] for symbol in comparison.free_symbols):
        return None
    numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    left, right = (float(side.xreplace(numbers)) for side in comparison.args)
    return f"rounding decides {comparison}" if math.isclose(left, right, abs_tol=1e-12) else None
