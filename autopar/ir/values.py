"""What flows along the edges of a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from ..torch_compat.symbols import expression_of
from .placement import Placements

Size: TypeAlias = int | sympy.Expr
Sizes = Mapping[sympy.Symbol, int]


class Role(StrEnum):
    """What a value is for."""

    WEIGHT = "weight"
    GRADIENT = "gradient"
    PENDING = "pending"  # a gradient that `no_sync` has accumulated and not yet reduced
    STATE = "state"  # a buffer, or another tensor that a module holds
    CONSTANT = "constant"
    INPUT = "input"
    SIZE = "size"  # the number that a symbolic dimension stands for
    ACTIVATION = "activation"
    OUTPUT = "output"
    TANGENT = "tangent"  # the gradient that arrives for an output; None if the loss does not use it
    INPUT_GRADIENT = "input_gradient"
    HANDLE = "handle"  # a collective in flight
    BUNDLE = "bundle"  # tensors that a pipeline's schedule passes on as one
    TRANSFER = "transfer"  # no value has it, as a bundle in flight is a `HANDLE`; plugins may still name it


#: Values that outlive a call, so that a graph which is given them does not free them.
LASTING = frozenset({Role.WEIGHT, Role.STATE, Role.CONSTANT, Role.SIZE})


class Key(NamedTuple):
    """Identifies a value across the graphs of a program."""

    role: Role
    name: str

    def __str__(self) -> str:
        return f"{self.role}[{self.name}]"


class Storage(NamedTuple):
    """Memory that several values may view."""

    name: str
    nbytes: Size


@dataclass(frozen=True)
class Value:
    """A tensor's identity and type. `shape` is the whole tensor's, whatever part of it a rank holds.

    Along the tensor axis, it is that of a member's part: the plan's member for an activation, and the first, which has
    most, for a weight or a gradient. So all members choose the same buckets.
    """

    role: Role
    name: str
    shape: tuple[Size, ...] = ()
    dtype: torch.dtype | None = None
    placements: Placements | None = None  # what does not travel may have none
    storage: Storage | None = None  # None: memory of its own, as large as its shape
    on_host: bool = False  # it lies in host memory, and not on the accelerator

    @cached_property
    def key(self) -> Key:
        return Key(self.role, self.name)

    @cached_property
    def nbytes(self) -> Size:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0


def size_of(size: Any) -> Size:
    """A traced dimension, as a number or an expression in the input's symbolic dimensions."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    expression = expression_of(size)
    return int(expression) if expression.is_number else expression


def evaluate(size: Size, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    if size in sizes:  # a bare symbol, as most are
        return int(sizes[size])
    return int(size.xreplace({symbol: sympy.Integer(value) for symbol, value in sizes.items()}))


def describe(role: Role, name: str, traced: Any, storage: Storage | None = None) -> Value:
    """The value for a traced tensor or number."""
    if not isinstance(traced, torch.Tensor):
        return Value(role, name)
    return Value(role, name, tuple(map(size_of, traced.shape)), traced.dtype, storage=storage)
