"""Traces the calls of a hand-written mixture of experts that have no kernel for stand-in data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...kernels.products import grouped_mm
from ...torch_compat.tensors import version_of
from ...torch_compat.tracing import is_fake, without_function_modes
from .templates import Templates

_PICKING = {"topk", "sort", "argsort", "argmax", "max"}
#: Their results have no values but those of their first operand.
_RESHAPING = {"view", "reshape", "flatten", "ravel", "squeeze", "contiguous"}
_KEEPING = _RESHAPING | {"clone", "detach", "int", "long", "__getitem__", "sort"}


class Routing(TorchFunctionMode):
    """Replaces `_grouped_mm` outside bfloat16, and `bincount` of picks that its `minlength` is known to cover."""

    def __init__(self, templates: Templates) -> None:
        super().__init__()
        self._templates = templates
        self._bounds = WeakIdKeyDictionary()  # for a tensor of places: a number above them all, as of a version

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not (args and is_fake(args[0])):
            return func(*args, **kwargs)
        if name == "_grouped_mm" and (operands := _plain_product(*args, **kwargs)):
            return grouped_mm(*operands)
        if name == "bincount" and (counts := self._counts(*args, **kwargs)) is not None:
            return counts
        result = func(*args, **kwargs)
        if name in _PICKING or name in _KEEPING:
            with without_function_modes():
                self._note(name, args, kwargs, result)
        elif self._templates.is_in_layer and _may_write(name) and not args[0].is_floating_point():
            self._bounds.clear()  # a write to a template's stand-in leaves its version as it is
        return result

    def _bound_of(self, tensor: Tensor) -> int | None:
        bound, version = self._bounds.get(tensor, (None, None))
        return bound if bound is not None and version == version_of(tensor) else None

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        source, (values, places) = args[0], (result[0], result[-1]) if isinstance(result, tuple) else (result, result)
        if (
            name in _KEEPING
            and (bound := self._bound_of(source)) is not None
            and values.dtype in (torch.int32, torch.int64)
        ):
            self._bounds[values] = bound, version_of(values)
        elif name in _PICKING and source.dim() and source.is_floating_point() and places.dtype is torch.int64:
            position = 2 if name == "topk" else 1
            dim = args[position] if len(args) > position else kwargs.get("dim", None if "max" in name else -1)
            if isinstance(dim, int) and isinstance(size := source.shape[dim], int):
                self._bounds[places] = size, version_of(places)

    def _counts(self, places: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor | None:
        with without_function_modes():
            bound = self._bound_of(places)
        if (
            bound is None
            or weights is not None
            or not isinstance(minlength, int)
            or bound > minlength
            or places.dim() != 1
        ):
            return None
        places = places.long()
        return places.new_zeros(minlength).scatter_add(0, places, torch.ones_like(places))


def _may_write(name: str) -> bool:
    return name.startswith(("__i", "__set")) if name.startswith("__") else name.endswith("_")


def _plain_product(left: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The operands of a product that torch can run, and cannot trace."""
    is_plain = offs is not None and bias is None and out_dtype in (None, left.dtype) and left.dtype == mat2.dtype
    has_rows = {left.dim(), mat2.dim()} == {2, 3} and left.shape[-1] == mat2.shape[-2]
    return (left, mat2, offs) if is_plain and has_rows and left.dtype in (torch.float32, torch.float16) else None
