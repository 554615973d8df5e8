"""Joins a compiled call to autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import UsageError

#: From a tangent for each output (None if the loss does not use it) to a gradient for each leaf.
Backward = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


def attach(
    outputs: Sequence[Tensor], differentiable: Sequence[bool], leaves: Sequence[Tensor], backward: Backward
) -> Any:
    """Return the outputs as results of one autograd node. Gradients flow through autograd, so hooks see them."""
    return _Compiled.apply([outputs, differentiable, backward], *leaves)


def link(outputs: Sequence[Tensor], earlier: Tensor, backward: Callable[[Sequence[Any]], Tensor | None]) -> Any:
    """Return the outputs with an autograd edge to an `earlier` one.

    `backward` gives what flows along that edge, from their tangents.
    """
    return _Link.apply(backward, earlier, *outputs)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, earlier: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run = backward
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        return None, ctx.run(tangents), *tangents


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: list[Any], *leaves: Tensor) -> tuple[Tensor, ...]:
        outputs, differentiable, ctx.run = call
        outputs = [output.detach() for output in outputs]
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, differentiable) if not flag))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        return None, *ctx.run(tangents)


def refuse_second_backward() -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time, after its saved values were freed. "
        "Pass retain_graph=True to the first backward."
    )


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise UsageError(
            "A compiled model has no second derivatives, so backward cannot take create_graph=True. "
            "Compute that gradient inside the model's forward."
        )
