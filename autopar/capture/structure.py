"""Takes arguments and results apart into tensors and the structure around them, and puts them together again."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.values import Size, Sizes, evaluate, size_of
from ..torch_compat.dynamo import is_block_mask
from ..torch_compat.symbols import SYMBOLIC
from ..torch_compat.tensors import pytree

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device, type(...))
_BY_IDENTITY = (type, nn.Module, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_WHOLE = (*SCALARS, *_BY_IDENTITY, *SYMBOLIC)
_MAX_DEPTH = 32


def same(first: Any, second: Any) -> bool:
    """Whether two Python values would trace to the same graph."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float | complex):  # zero has a sign, and NaN equals nothing
        return repr(first) == repr(second)
    return isinstance(first, (*SCALARS, types.MethodType, slice)) and bool(first == second)


@dataclass(frozen=True)
class Leaf:
    """The place of a tensor in a structure."""


@dataclass(frozen=True)
class Computed:
    """A number that depends on the input's shape, or on an integer argument."""

    size: Size


@dataclass(frozen=True, eq=False)
class Constant:
    """A value that is not taken apart. Two are equal if they would trace to the same graph."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and same(self.value, other.value)


@dataclass(frozen=True)
class Container:
    """A pytree node, if `kind` is a `TreeSpec`; else an object of class `kind`, with its attributes and items."""

    kind: Any
    children: tuple[Structure, ...]


Structure = Leaf | Computed | Constant | Container


def flatten(value: Any) -> tuple[list[Tensor], Structure]:
    tensors: list[Tensor] = []

    def visit(value: Any, ancestors: tuple[int, ...]) -> Structure:
        if isinstance(value, Tensor):
            tensors.append(value)
            return Leaf()
        if isinstance(value, torch.SymInt):
            return Computed(size_of(value))
        if isinstance(value, _WHOLE) or is_block_mask(value) or id(value) in ancestors or len(ancestors) > _MAX_DEPTH:
            return Constant(value)
        inner = (*ancestors, id(value))
        if isinstance(value, torch.Size):
            return Container(torch.Size, (visit(list(value), inner),))
        # torch keeps `is_leaf` in a cycle, so it must not hold the value.
        children, spec = pytree.tree_flatten(value, is_leaf=lambda child: id(child) != inner[-1])
        if not spec.is_leaf():
            return Container(spec, tuple(visit(child, inner) for child in children))
        if hasattr(value, "__dict__") and type(value).__new__ in (object.__new__, dict.__new__):
            items = dict(value) if isinstance(value, dict) else {}
            return Container(type(value), (visit(dict(vars(value)), inner), visit(items, inner)))
        return Constant(value)

    try:
        return tensors, visit(value, ())
    finally:
        visit = None  # type: ignore[assignment]  # a cycle, which would keep the tensors until the next collection


def unflatten(tensors: Sequence[Any], structure: Structure, sizes: Sizes | None = None) -> Any:
    remaining = iter(tensors)

    def build(structure: Structure) -> Any:
        match structure:
            case Leaf():
                return next(remaining)
            case Computed(size):
                return evaluate(size, sizes or {})
            case Constant(value):
                return value
        children = [build(child) for child in structure.children]
        if structure.kind is torch.Size:
            return torch.Size(*children)
        if not isinstance(structure.kind, type):
            return pytree.tree_unflatten(children, structure.kind)
        attributes, items = children
        result = structure.kind.__new__(structure.kind)  # type: ignore[call-overload]
        vars(result).update(attributes)
        for key, item in items.items():
            result[key] = item
        return result

    try:
        return build(structure)
    finally:
        build = None  # type: ignore[assignment]  # as in `flatten`


def first_positions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """For each tensor, the index at which it first occurs. Code may ask whether two arguments are one object."""
    found: dict[int, int] = {}
    return tuple(found.setdefault(id(tensor), index) for index, tensor in enumerate(tensors))


def leaves(structure: Structure) -> Iterator[Leaf | Computed | Constant]:
    if isinstance(structure, Container):
        for child in structure.children:
            yield from leaves(child)
    else:
        yield structure


def has_symbols(structure: Structure) -> bool:
    """Whether a structure holds a symbolic number, which means nothing outside its trace."""
    values = (leaf.value if isinstance(leaf, Constant) else leaf for leaf in leaves(structure))
    return any(isinstance(value, (Computed, *SYMBOLIC)) for value in values)


def is_sealed(value: Any) -> bool:
    """Whether a constant hides contents that could change without its identity changing."""
    return not isinstance(value, (*SCALARS, *_BY_IDENTITY, slice))


def describe_sealed(value: Any) -> str:
    return "a mask of flex_attention" if is_block_mask(value) else "an object that cannot be taken apart"
