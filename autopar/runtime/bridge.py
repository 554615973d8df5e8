"""Joins a compiled call to autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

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


def announce(weights: Sequence[Tensor], starting: Callable[[], object]) -> Sequence[Tensor]:
    """Return aliases of the weights. A backward that passes through them calls `starting` before it reaches those."""
    aliases: Sequence[Tensor] = _Announced.apply(starting, *weights)
    return aliases


class _Announced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, starting: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.starting = starting
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.starting()
        return None, *gradients


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, earlier: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run = backward
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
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
        return None, *ctx.run(tangents)


def refuse_second_backward() -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time, after its saved values were freed. "
        "Pass retain_graph=True to the first backward."
    )
