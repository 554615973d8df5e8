"""Stands for an output that a training call does not return."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ..capture import Capture
from ..capture.structure import unflatten
from ..errors import UsageError
from ..ir.values import Key, Role, Sizes, evaluate, size_of
from ..torch_compat.tensors import Wrapper


def assemble(outputs: dict[int, torch.Tensor], capture: Capture, sizes: Sizes, device: torch.device) -> Any:
    """Build the model's output from its tensors, with a placeholder for each that is withheld."""
    trace = capture.trace
    results = trace.results if trace.withheld else {}
    for index in trace.withheld:
        fake = results[Key(Role.OUTPUT, str(index))].meta["val"]
        shape = [evaluate(size_of(size), sizes) for size in fake.shape]
        outputs[index] = Withheld(trace.field_name(index), shape, fake.dtype, device)
        if index in capture.withheld_with_gradient:
            outputs[index] = _Refusing.apply([outputs[index]], torch.empty(0, device="cpu", requires_grad=True))
    assert capture.output
    return unflatten([outputs[index] for index in range(len(outputs))], capture.output, sizes)


class _Refusing(torch.autograd.Function):
    """Makes a placeholder require a gradient, as the real output would. A backward through it raises."""

    @staticmethod
    def forward(ctx: Any, placeholder: list[Withheld], _: torch.Tensor) -> Withheld:
        ctx.field = placeholder[0].field
        return placeholder[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise _refusal(ctx.field)


def _refusal(field: str) -> UsageError:
    return UsageError(
        f"Under this strategy, a training call does not return {field!r}. To read it, name it, "
        f"as in Strategy(outputs=[{field!r}]). To compute the loss from it, pass "
        f"autopar.compile(..., loss_fn=...)."
    )


class Withheld(Wrapper):
    """A placeholder for an output, which raises when its values are read.

    It has a shape and a dtype, and may be detached or cast, as libraries do with all of an output.
    """

    field: str

    @staticmethod
    def __new__(cls: Any, field: str, shape: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
        self = cls.typed(shape, dtype=dtype, device=device)
        self.field = field
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found: list[Withheld] = []
        torch.fx.node.map_aggregate((args, kwargs), lambda item: found.append(item) if isinstance(item, cls) else None)
        self, options = found[0], kwargs or {}
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return cls(self.field, self.shape, options.get("dtype") or self.dtype, options.get("device") or self.device)
        raise _refusal(self.field)

    def register_hook(self, hook: Any) -> Any:
        raise _refusal(self.field)

    def retain_grad(self) -> None:
        raise _refusal(self.field)

    def tolist(self) -> Any:
        raise _refusal(self.field)

    def numpy(self, *, force: bool = False) -> Any:
        raise _refusal(self.field)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Withheld({self.field!r}, shape={tuple(self.shape)})"
