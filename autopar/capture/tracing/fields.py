"""Names the tensors of a model's output, and finds its loss among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...ir.values import size_of
from ..structure import flatten
from .subject import Settings


def field_names(output: Any, tensors: Sequence[Tensor]) -> list[tuple[str, ...]]:
    """For each tensor, the keys, attributes or positions under which the output holds it."""
    if isinstance(output, Tensor):
        fields: Mapping[Any, Any] = {"0": output}
    elif isinstance(output, Mapping):
        fields = output
    elif isinstance(output, tuple | list):
        fields = dict(zip(getattr(output, "_fields", range(len(output))), output))
    else:
        fields = getattr(output, "__dict__", {})
    held = {str(name): set(map(id, flatten(value)[0])) for name, value in fields.items()}
    return [tuple(name for name in held if id(tensor) in held[name]) for tensor in tensors]


def find_loss(tensors: Sequence[Tensor], names: Sequence[tuple[str, ...]]) -> list[int]:
    """The position of the scalar named "loss", or else of the first that has a gradient. Empty if there is none."""
    scalars = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and is_scalar(tensor.shape)]
    scalars.sort(key=lambda index: tensors[index].ndim > 0)  # the predictions for one row may have one element too
    return ([index for index in scalars if "loss" in names[index]] or scalars)[:1]


def find_withheld(
    tensors: Sequence[Tensor], names: Sequence[tuple[str, ...]], settings: Settings, only_loss: bool
) -> frozenset[int]:
    """The positions of the tensors that a call in grad mode leaves out: all but scalars and the fields asked for."""
    if settings.pipelined:
        prunes = bool(find_loss(tensors, names))
    elif only_loss and not settings.outputs:
        prunes = any("loss" in names[index] or index == 0 for index in find_loss(tensors, names))
    else:
        prunes = bool(settings.outputs) and any(tensor.requires_grad for tensor in tensors)
    large = [index for index, tensor in enumerate(tensors) if not is_scalar(list(map(size_of, tensor.shape)))]
    return frozenset(index for index in large if prunes and set(names[index]).isdisjoint(settings.outputs))


def is_scalar(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) and size == 1 for size in shape)
