"""The tensors that eager code finds in place of weights that are gathered layer by layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...errors import CaptureError
from ...torch_compat.tensors import IS_PARAMETER, Wrapper, pytree
from ...torch_compat.tracing import is_tracing, outside_tracing
from .tampering import writes_weight


class LazyWeight(Wrapper):
    """Autograd's leaf for a weight. It has no memory, and an operator that reads it has the weight gathered."""

    _weight_name: str
    _gather: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, name: str, like: Tensor, dtype: torch.dtype, gather: Callable[[], Tensor]) -> Any:
        self = cls.typed(like.shape, dtype=dtype, device=like.device)
        vars(self).update({"_weight_name": name, "_gather": gather, IS_PARAMETER: True})
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_tracing():  # a layer's graph would take it for a constant, so that layer must stay eager
            raise RuntimeError("a weight of another layer is read")
        args, kwargs = pytree.tree_map_only(cls, lambda weight: weight._gather(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def plain(self) -> Tensor:
        """The weight with its memory, as an `nn.Parameter` whose gradient flows on to this leaf.

        Kernels that are no operators need one. Whoever holds it keeps that memory, so nothing can read a freed weight.
        """
        with outside_tracing(), torch.inference_mode(False), torch.enable_grad():
            plain: Tensor = torch.ops.aten._unsafe_view.default(self, self.shape)  # autograd cannot detach a view
        plain.__class__ = _PlainWeight
        vars(plain).update(vars(self), _leaf=self)
        return plain

    @property
    def data(self) -> Tensor:
        return self._gather().data

    @data.setter
    def data(self, value: Tensor) -> NoReturn:
        raise CaptureError(writes_weight(self._weight_name, GATHERED_BY_LAYER))

    def tolist(self) -> Any:
        return self.data.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def data_ptr(self) -> int:
        return self.data.data_ptr()

    def untyped_storage(self) -> Any:
        return self.data.untyped_storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.data.clone(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self._weight_name}, shape={tuple(self.shape)}, dtype={self.dtype})"


GATHERED_BY_LAYER = "under zero=3 it is gathered only while its layer runs"


class _PlainWeight(nn.Parameter):
    """A weight with its memory. It is no leaf, but shows its leaf's `.grad`, and can be frozen as one."""

    _leaf: Tensor

    def requires_grad_(self, requires_grad: bool = True) -> _PlainWeight:
        self._leaf.requires_grad_(requires_grad)
        if not requires_grad:
            self.detach_()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    @property
    def grad(self) -> Tensor | None:
        return self._leaf.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._leaf.grad = value
