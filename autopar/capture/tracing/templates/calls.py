"""Tells which calls of torch a template can hold, and what makes two of them equal."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ....ir.aten import is_mutation, is_number
from ....ir.values import size_of
from ....torch_compat.autograd import SET_GRAD_MODE, pack_hook
from ....torch_compat.operators import library_of
from ....torch_compat.tensors import HIDDEN_GETTERS
from ....torch_compat.tracing import has_foreign_operator_mode, is_transformed, kernel_choices
from ...call import Mode
from ...guards.authors import Author, author_of
from ...structure import SCALARS
from .stamps import Unequal

_ATTRIBUTES = "shape ndim dtype itemsize device layout is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_nested"
_METHODS = "size dim stride storage_offset numel element_size is_contiguous is_floating_point is_complex __len__"
#: These leave no node, and give for a stand-in what they would for the tensor that it stands for.
QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.is_floating_point, torch.is_complex, torch.numel, torch.result_type, torch.device, SET_GRAD_MODE),
}
REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__
#: These give the right answer only for a tensor from outside the layer.
AUTOGRAD_QUESTIONS = {REQUIRES_GRAD, *HIDDEN_GETTERS}

_CONSTANTS = (*SCALARS, torch.layout, torch.memory_format)


def ambient(device_type: str) -> Hashable:
    """The settings under which a call is made."""
    mode = Mode.current(device_type)
    if mode.autocast and torch.is_autocast_cache_enabled():
        raise Unequal("autocast's cache may share a cast between layers")
    if has_foreign_operator_mode() or is_transformed() or pack_hook():
        raise Unequal("a mode, a transform or a hook for saved tensors must see its ops")
    return mode, kernel_choices()


def comparable(value: Any, tensor: Callable[[Tensor], Hashable]) -> Hashable:
    """An argument in a form that is equal for those that are traced alike."""
    if isinstance(value, Tensor):
        return Tensor, tensor(value)
    kind: Any = type(value)
    if kind in (tuple, list, torch.Size):
        return kind, *[comparable(item, tensor) for item in value]
    if kind is dict:
        return kind, *[(name, comparable(item, tensor)) for name, item in value.items()]
    if kind is slice:
        return kind, comparable((value.start, value.stop, value.step), tensor)
    if isinstance(value, _CONSTANTS):  # zero has a sign, and NaN equals nothing
        return kind, repr(value) if isinstance(value, float | complex) else value
    if kind is torch.SymInt and not _is_rounded(size := size_of(value)):
        return kind, size
    raise Unequal(f"torch is given a {kind.__name__}")


@functools.lru_cache(maxsize=1024)
def _is_rounded(size: Any) -> bool:
    """Whether a size comes from floats. Sympy regroups those, so equal formulas may round differently."""
    return not isinstance(size, int) and size.has(sympy.Float)


def check_function(function: Callable[..., Any]) -> None:
    """Refuse a function that may depend on more than its arguments, or do more than return and write tensors."""
    module = getattr(function, "__module__", None) or "torch"
    library = library_of(function)
    is_torchs = _is_trusted(library) if library else author_of(module) is Author.FRAMEWORK
    differentiates = module.startswith("torch.autograd") or function is Tensor.backward
    if not is_torchs or differentiates or function.__name__ == "__set__":
        raise Unequal(f"it calls {function.__name__}")


def check_nodes(function: Callable[..., Any], nodes: Sequence[fx.Node]) -> None:
    """Refuse a call that changes a tensor's type, or whose effect its nodes do not show."""
    ops: list[Any] = [node for node in nodes if node.op == "call_function" and not is_number(node)]
    if not ops and function.__name__.endswith("_") and function != REQUIRES_GRAD:
        raise Unequal(f"it calls {function.__name__}")
    for node in ops:
        if node.target is operator.getitem:
            continue
        if not _is_trusted(library_of(node.target)) or torch.Tag.inplace_view in node.target.tags:
            raise Unequal(f"it runs {node.target}")
        if is_mutation(node) and not node.target.overloadpacket.__name__.endswith("_"):  # `out=` may resize
            raise Unequal(f"it runs {node.target}")


def _is_trusted(library: str | None) -> bool:
    """Whether the fake kernels and the derivatives of a library's operators depend on their arguments alone."""
    return library in ("aten", "autopar") or author_of(library) is Author.FAMILIAR
