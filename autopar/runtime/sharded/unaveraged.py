"""What stands for a sharded parameter's gradient while a part of it is this rank's alone."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import UsageError
from ...torch_compat.autograd import in_backward
from ...torch_compat.tensors import Wrapper
from .calls import describe, replace
from .tensor import ShardedTensor

aten = torch.ops.aten


@dataclass(eq=False)
class Terms:
    """A gradient as the sum of what ranks have averaged and what this rank holds whole."""

    parameter: weakref.ref[ShardedTensor]
    reduced: ShardedTensor | None = None
    own: Tensor | None = None
    refusal: str | None = None  # why the sum is not what DDP's `.grad` would hold
    cleared: bool = False

    def add(self, term: Tensor) -> None:
        if isinstance(term, ShardedTensor):
            self.reduced = term.like(term.local.clone()) if self.reduced is None else self.reduced.add_(term)  # type: ignore[assignment]
        else:
            self.own = term.clone(memory_format=torch.contiguous_format) if self.own is None else self.own.add_(term)

    def value(self) -> Tensor:
        """Return the sum, to read or to write. Collective if it must gather the averaged term, which happens once."""
        if self.refusal:
            raise UsageError(self.refusal)
        if self.reduced is not None and not self.cleared:
            whole, self.reduced = self.reduced.whole(), None
            self.add(whole)
        found = self.reduced if self.own is None else self.own
        assert found is not None
        return found

    def clear(self) -> None:
        """Zero the gradient. Zeros are the same on all ranks, so the parameter gets an ordinary sharded one back."""
        parameter = self.parameter()
        assert parameter is not None
        if self.reduced is None:
            self.reduced = parameter.like(torch.zeros_like(parameter.local))
        else:
            self.reduced.zero_()
        self.own, self.refusal, self.cleared = None, None, True
        if isinstance(parameter.grad, Unaveraged) and parameter.grad.terms is self:
            parameter.grad = self.reduced


class Unaveraged(Wrapper):
    """A `.grad` between `no_sync` steps. It can always be zeroed and accumulated into, with no communication."""

    terms: Terms

    @staticmethod
    def __new__(cls: Any, terms: Terms, like: Tensor) -> Any:
        self = cls.typed(like.shape, dtype=like.dtype, device=like.device)
        self.terms = terms
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if func is aten.detach.default:
            return cls(args[0].terms, args[0])
        if describe(func).zeroes:
            for tensor in first if isinstance(first, list | tuple) else args:
                tensor.terms.clear() if isinstance(tensor, cls) else tensor.zero_()
            return first if isinstance(first, Tensor) else None
        if func is aten.add_.Tensor and isinstance(first, cls) and _accumulating(args, kwargs):
            first.terms.add(args[1])
            return first

        def value(tensor: Tensor) -> Tensor:
            return tensor.terms.value() if isinstance(tensor, Unaveraged) else tensor

        return func(*replace(args, value), **{key: replace(item, value) for key, item in (kwargs or {}).items()})

    @property
    def data(self) -> Tensor:
        return Unaveraged(self.terms, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.terms.value().data = value

    def tolist(self) -> Any:
        return self.terms.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.terms.value().numpy(force=force)

    def data_ptr(self) -> int:
        return self.terms.value().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.terms.value().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.terms.value().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unaveraged(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def _accumulating(args: Any, kwargs: Any) -> bool:
    """Whether this `add_` is autograd's, which adds a whole term."""
    self, term = args[:2]
    alike = type(term) in (Tensor, ShardedTensor) and term.shape == self.shape
    return alike and not kwargs and not self.terms.cleared and in_backward()


def terms_of(parameter: ShardedTensor) -> Terms:
    """Make the parameter's `.grad` an `Unaveraged` of the same value, and return its terms."""
    gradient = parameter.grad
    if isinstance(gradient, Unaveraged):
        return gradient.terms
    terms = Terms(weakref.ref(parameter))
    if isinstance(gradient, ShardedTensor):
        terms.reduced = gradient
    else:
        terms.own = gradient
    parameter.grad = Unaveraged(terms, parameter)
    return terms


class Carrier(ShardedTensor):
    """Zeros with no memory, which make autograd run a parameter's hooks. The first of those brings the real term.

    A whole term could not take their place: adding it to a regulariser's sharded one would gather on one rank alone.
    """

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.add.Tensor, aten.add_.Tensor):
            return args[1] if isinstance(args[0], cls) else args[0]

        def zeros(tensor: Tensor) -> Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)

        return func(*replace(args, lambda t: zeros(t) if isinstance(t, cls) else t), **(kwargs or {}))
