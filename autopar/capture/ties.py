"""Finds memory that a parameter shares with another tensor of the model. Such a tie lasts only while both are whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..torch_compat.modules import buffers_of, hook_results
from ..torch_compat.tensors import storage_id


class Tie(NamedTuple):
    """The names of a parameter and of another tensor that shares memory with it."""

    parameter: str
    other: str  # a parameter, a buffer or a tensor attribute

    def __str__(self) -> str:
        return f"{self.parameter} and {self.other} share memory"


def find_ties(model: nn.Module) -> list[Tie]:
    """Find each parameter that overlaps another tensor of the model in memory.

    One object under two names is no tie, and nor are disjoint views of one buffer.
    """
    parameters = dict(model.named_parameters())
    known = {id(parameter) for parameter in parameters.values()}
    tensors = parameters | {name: tensor for name, tensor in _held(model) if id(tensor) not in known}
    spans = sorted((_span(tensor), name) for name, tensor in tensors.items() if _has_memory(tensor))
    ties, open_spans = [], list[tuple[tuple[str, int, int], str]]()
    for span, name in spans:
        open_spans = [
            (earlier, other) for earlier, other in open_spans if earlier[0] == span[0] and earlier[2] > span[1]
        ]
        for _, other in open_spans:
            first, second = sorted((name, other), key=lambda each: (each not in parameters, each))
            if first in parameters and overlap(tensors[first], tensors[second]):
                ties.append(Tie(first, second))
        open_spans.append((span, name))
    return sorted(ties)


def release_hook_results(model: nn.Module) -> None:
    """Replace by copies the weights that torch's hooks have computed, as those view a parameter or hold its graph."""
    for module in model.modules():
        for name in hook_results(module):
            vars(module)[name] = vars(module)[name].detach().clone()


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have a byte in common."""
    if not (_has_memory(first) and _has_memory(second)):
        return False
    (space, start, end), (other_space, other_start, other_end) = _span(first), _span(second)
    if space != other_space or end <= other_start or other_end <= start:
        return False
    if start == other_start or (first.is_contiguous() and second.is_contiguous()):
        return True
    origin, unit = min(start, other_start), math.gcd(first.itemsize, second.itemsize, start - other_start)
    marks = torch.zeros((max(end, other_end) - origin) // unit, dtype=torch.bool, device="cpu")

    def covered(tensor: Tensor, offset: int) -> Tensor:
        width = tensor.itemsize // unit
        dims = [(size, stride * width) for size, stride in zip(tensor.shape, tensor.stride()) if stride]
        sizes, strides = zip(*dims, (width, 1))
        return marks.as_strided(sizes, strides, (offset - origin) // unit)

    covered(first, start).fill_(True)
    return bool(covered(second, other_start).any())


def _held(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The modules' buffers and tensor attributes, also those in a list, a tuple or a dict."""
    for path, module in model.named_modules():
        attributes = {name: value for name, value in vars(module).items() if value is not buffers_of(module)}
        for name, value in (attributes | buffers_of(module)).items():
            name = f"{path}.{name}".lstrip(".")
            if isinstance(value, Tensor):
                yield name, value
            elif isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}[{key!r}]", item) for key, item in items if isinstance(item, Tensor))


def _has_memory(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return plain and tensor.numel() > 0


def _span(tensor: Tensor) -> tuple[str, int, int]:
    """An address space, and the tensor's first byte and end in it. Each meta storage is a space of its own."""
    space = f"meta {storage_id(tensor)}" if tensor.is_meta else str(tensor.device)
    start = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return space, int(start), int(start + (last + 1) * tensor.itemsize)
