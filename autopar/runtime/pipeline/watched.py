"""Notices a script that wants the gradient of an output other than the loss. That backward has run already."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...distributed.control.plane import ControlPlane
from ...errors import UsageError
from ...torch_compat.autograd import requested_edges
from ...torch_compat.tensors import gradient_hooks


class Watched:
    """Detects hooks, `retain_grad` and `torch.autograd.grad` on one call's outputs other than the loss."""

    def __init__(self, outputs: Mapping[str, Tensor], loss: Tensor, control: ControlPlane) -> None:
        """`outputs` are the others that require a gradient, by name."""
        self._outputs = {name: (weakref.ref(tensor), gradient_hooks(tensor)) for name, tensor in outputs.items()}
        self._control = control
        for name, tensor in outputs.items():
            tensor.grad_fn.metadata[id(self), tensor.output_nr] = name  # type: ignore[union-attr, index]
        if outputs:  # it runs even where `torch.autograd.grad` stops short of the call's node
            loss.register_hook(self._refuse_request)

    def refusal(self) -> str | None:
        for name, (reference, hooks) in self._outputs.items():
            if hooks or ((tensor := reference()) is not None and tensor.retains_grad):
                return _too_late("a hook or retain_grad waits for", name)
        return None

    def _refuse_request(self, _: Any) -> None:
        for node, number in requested_edges() or ():
            if name := node.metadata.get((id(self), number)):
                self._control.fail(error := UsageError(_too_late("torch.autograd.grad asks for", name)))
                raise error


def _too_late(who: str, name: str) -> str:
    return (
        f"{who} the gradient of the output {name!r}, but a pipeline has run backward inside the model's call. "
        f"Register a hook inside forward, or leave pipeline out."
    )
