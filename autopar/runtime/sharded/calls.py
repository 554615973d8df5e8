"""What an operator's schema says, and a call's tensors."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...analysis import einsums
from ...analysis.rules import reads_only_type, rule_for
from ...torch_compat.collectives import is_collective
from ...torch_compat.operators import schema_of


class OperatorKind(Enum):
    """How an operator can run on sharded tensors."""

    ALIAS = auto()
    VIEW = auto()
    RESHAPE_IN_PLACE = auto()
    COMPOSITE = auto()  # made of other operators; seen whole only in inference mode
    FACTORY = auto()  # reads no values of its first argument
    POINTWISE = auto()
    FOREACH = auto()  # pointwise over lists, fused optimizers included
    EDIT = auto()  # each written element depends on no other element of the written tensor
    COLLECTIVE = auto()
    FOREIGN = auto()  # may write to an argument without declaring it
    OTHER = auto()


_FUSED = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"}


@dataclass(frozen=True)
class Operator:
    """What an operator's schema, tags and rule say about it."""

    func: Any
    name: str
    kind: OperatorKind
    arguments: tuple[str, ...]
    written: tuple[int, ...]  # positions in `arguments`
    zeroes: bool
    overwrites: bool  # all of its first argument, without reading it
    draws: bool
    code: int  # the same in every process


def _tagged_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, key).tags for key in packet.overloads())


def _kind(func: Any, name: str) -> OperatorKind:
    if name in ("detach", "alias"):
        return OperatorKind.ALIAS
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return OperatorKind.COMPOSITE
    if is_collective(func):
        return OperatorKind.COLLECTIVE
    if torch.Tag.inplace_view in func.tags:
        return OperatorKind.RESHAPE_IN_PLACE
    if name in ("_conj", "_neg_view"):  # strides cannot describe these views
        return OperatorKind.OTHER
    if func.is_view:
        return OperatorKind.VIEW
    if func.namespace not in ("aten", "prims") and torch.Tag.pointwise not in func.tags:
        return OperatorKind.FOREIGN
    if any(argument.name == "running_mean" for argument in schema_of(func).arguments):  # the batch norms
        return OperatorKind.FOREIGN
    if reads_only_type(func) and not schema_of(func).is_mutable:
        return OperatorKind.FACTORY
    if torch.Tag.nondeterministic_seeded in func.tags:
        return OperatorKind.EDIT if name.endswith("_") else OperatorKind.OTHER
    if name in _FUSED or (name.startswith("_foreach_") and name not in _FOREACH_REDUCTIONS):
        return OperatorKind.FOREACH
    rule = rule_for(func)
    if torch.Tag.pointwise in func.tags or (rule.einsum is einsums.elementwise and len(schema_of(func).returns) == 1):
        return OperatorKind.POINTWISE
    if name.endswith("_") and _tagged_pointwise(name[:-1]):
        return OperatorKind.POINTWISE
    return OperatorKind.EDIT if rule.edits and name.endswith("_") else OperatorKind.OTHER


@functools.cache
def describe(func: Any) -> Operator:
    name, arguments = func.overloadpacket.__name__, schema_of(func).arguments
    return Operator(
        func,
        name,
        _kind(func, name),
        tuple(argument.name for argument in arguments),
        tuple(i for i, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write),
        zeroes=name in ("zero_", "_foreach_zero_"),
        overwrites=name in ("zero_", "fill_", "copy_", "_foreach_zero_", "_foreach_copy_"),
        draws=torch.Tag.nondeterministic_seeded in func.tags,
        code=zlib.crc32(str(func).encode()),
    )


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def replace(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [replace(item, change) for item in value]
    return tuple(replace(item, change) for item in value) if isinstance(value, tuple) else value


class OperatorCall(NamedTuple):
    """An operator with its arguments."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        if name in self.op.arguments[: len(self.args)]:
            return self.args[self.op.arguments.index(name)]
        return self.kwargs.get(name, default)

    def operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.operands())

    def written(self) -> list[Tensor]:
        return tensors_in([self.get(self.op.arguments[position]) for position in self.op.written])

    def run(self, change: Callable[[Any], Any]) -> Any:
        """Run the operator on stand-ins. A result that is a written argument is returned as it came in."""
        kwargs = {key: replace(value, change) for key, value in self.kwargs.items()}
        result = self.op.func(*replace(self.args, change), **kwargs)
        if result is None or not self.op.written:
            return result
        written = self.written()
        if isinstance(result, Tensor):
            return written[0] if schema_of(self.op.func).returns[0].alias_info else result
        return tuple(written) if schema_of(self.op.func).returns[0].alias_info else result
