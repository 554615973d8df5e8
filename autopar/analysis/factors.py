"""Describes how one call of an op can be cut into parts, as an einsum over factors.

Each dimension is a product of factors. `mm` is `ik,kj->ij`: a part of `i` gives that part of the result, and the parts
of `k` give terms of a sum. A view from `[B * L, H]` to `[B, L, H]` is `(bl)h->blh`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from ..ir.aten import arguments
from ..ir.values import Size, size_of

Factor = Hashable
#: For each dimension of a tensor, its factors from major to minor. A dimension that is broadcast has none.
Dims = tuple[tuple[Factor, ...], ...]
#: For each dimension of a tensor, a name for its one factor, or None if it must stay whole.
Labels = Sequence[Factor | None]


class OperandKey(NamedTuple):
    """The place of a tensor among an op's arguments."""

    argument: str
    item: int = 0  # in a list of tensors


@dataclass(frozen=True)
class Factors:
    """The factors of one call. To cut one, cut every operand that has it, and give each part the others whole."""

    sizes: Mapping[Factor, Size]
    operands: Mapping[OperandKey, Dims]
    #: None for a result that cannot be put together from parts.
    results: tuple[Dims | None, ...]
    #: The factors that cannot be cut. One that a result lacks can be, if it is `summed`.
    whole: frozenset[Factor] = frozenset()
    #: A result that lacks one of these is the sum of the parts' results.
    summed: frozenset[Factor] = frozenset()
    #: The op divides by the size of these, so a part's results count in proportion to its size.
    averaged: frozenset[Factor] = frozenset()
    #: The first result is a mean whose divisor is this other result, and a part counts in proportion to that.
    divisor: int | None = None
    #: The operand that is added to the sum. Only one part may add it.
    addend: OperandKey | None = None
    #: The arguments that spell out sizes, and so differ for a part. A plain number has one dimension.
    size_arguments: Mapping[str, Dims] = field(default_factory=dict)

    def dim_in(self, result: int, factor: Factor) -> int | None:
        """Return the dimension of a result that holds a factor, if one does."""
        return next((dim for dim, found in enumerate(self.results[result] or ()) if factor in found), None)


class Signature:
    """One call of an op: its arguments, and the shapes of its tensors."""

    def __init__(self, node: fx.Node) -> None:
        self.given = arguments(node)
        self.operands: dict[OperandKey, fx.Node] = {}
        for name, value in self.given.items():
            for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
                if isinstance(item, fx.Node) and isinstance(item.meta.get("val"), Tensor):
                    self.operands[OperandKey(name, index)] = item
        self.shapes = {key: _shape(operand.meta["val"]) for key, operand in self.operands.items()}
        fake = node.meta["val"]
        fakes = fake if isinstance(fake, list | tuple) else [fake]
        #: The shape of each result, or None for one that is no tensor.
        self.results = [_shape(each) if isinstance(each, Tensor) else None for each in fakes]

    @property
    def first(self) -> OperandKey:
        return next(iter(self.shapes))

    @property
    def result(self) -> tuple[Size, ...]:
        """The shape of the first result that is a tensor."""
        return next(shape for shape in self.results if shape is not None)

    def rank(self, argument: str) -> int:
        return len(self.shapes[OperandKey(argument)])

    def einsum(
        self,
        operands: Mapping[OperandKey, Labels],
        results: Sequence[Labels | None],
        *,
        broadcasts: bool = False,
        whole: Collection[Factor] = (),
        summed: Collection[Factor] = (),
        averaged: Collection[Factor] = (),
        **facts: Any,
    ) -> Factors:
        """Make factors from a label for each dimension.

        Operands that are left out stay whole, and so does a label whose dimensions differ in size.
        If the op `broadcasts`, an operand's dimensions of size one have no factor.
        """
        sizes: dict[Factor, Size] = {}
        uncut = set(whole)

        def label(shape: Sequence[Size], labels: Labels, may_broadcast: bool) -> Dims:
            dims: list[tuple[Factor, ...]] = []
            for size, factor in zip(shape, labels, strict=True):
                if may_broadcast and size == 1:
                    dims.append(())
                    continue
                if factor is None:
                    uncut.add(factor := object())
                if (known := sizes.setdefault(factor, size)) != size and sympy.expand(known - size) != 0:
                    uncut.add(factor)
                dims.append((factor,))
            return tuple(dims)

        operand_dims = {
            key: label(shape, operands.get(key, [None] * len(shape)), broadcasts) for key, shape in self.shapes.items()
        }
        result_dims = tuple(
            None if shape is None or labels is None else label(shape, labels, False)
            for shape, labels in zip(self.results, results, strict=True)
        )
        # Whatever these arguments are given, they spell out the first result's shape.
        spelled = {name: result_dims[0] for name in ("size", "input_size", "input_sizes") if name in self.given}
        facts.setdefault("size_arguments", {name: dims for name, dims in spelled.items() if dims is not None})
        return Factors(
            sizes, operand_dims, result_dims, frozenset(uncut), frozenset(summed), frozenset(averaged), **facts
        )


def _shape(fake: Tensor) -> tuple[Size, ...]:
    return tuple(map(size_of, fake.shape))
