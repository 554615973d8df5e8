"""Stands for an output that a training call does not return."""

from __future__ import annotations

from typing import Any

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
    assert capture.output
    return unflatten([outputs[index] for index in range(len(outputs))], capture.output, sizes)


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
        raise self._refusal()

    def _refusal(self) -> UsageError:
        return UsageError(
            f"Under this strategy, a training call does not return {self.field!r}. To read it, name it, "
            f"as in Strategy(outputs=[{self.field!r}]). To compute the loss from it, pass "
            f"autopar.compile(..., loss_fn=...)."
        )

    def register_hook(self, hook: Any) -> Any:
        raise self._refusal()

    def retain_grad(self) -> None:
        raise self._refusal()

    def tolist(self) -> Any:
        raise self._refusal()

    def numpy(self, *, force: bool = False) -> Any:
        raise self._refusal()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Withheld({self.field!r}, shape={tuple(self.shape)})"
