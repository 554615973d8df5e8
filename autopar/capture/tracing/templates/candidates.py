"""Guesses which layers are equal. A wrong guess costs time, and changes no result."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping

from torch import nn

from ....torch_compat.modules import parameters_of
from ...structure import SCALARS

#: A group's first layer is traced in full and its second makes the template, so fewer than these gain nothing.
MIN_LAYERS = 4
#: After this many wrong guesses, every layer is traced in full.
MAX_FAILURES = 3

_Traits = dict[tuple[str, str], Hashable]


class Candidates:
    """The groups of layers that look alike. It outlives an attempt at tracing, to remember the wrong guesses."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.failures = 0
        builds: dict[Hashable, dict[str, nn.Module]] = {}
        for path, layer in layers.items():
            builds.setdefault(_build(layer), {})[path] = layer
        groups = [group for alike in builds.values() if len(alike) >= MIN_LAYERS for group in _by_traits(alike)]
        self._groups = {path: group for group in groups if len(group) >= MIN_LAYERS for path in group}

    def group_of(self, path: str) -> frozenset[str] | None:
        return self._groups.get(path)

    def give_up(self, paths: Collection[str]) -> None:
        """Have these layers traced in full from now on."""
        self.failures += 1
        for path in list(self._groups):
            if path in paths or self.failures >= MAX_FAILURES:
                del self._groups[path]


def _build(layer: nn.Module) -> Hashable:
    """A layer's classes, and the types of its weights."""
    parts: list[object] = []
    for path, module in layer.named_modules():
        weights = (weight for weight in parameters_of(module).values() if weight is not None)
        parts += path, type(module), *((weight.shape, weight.dtype, weight.requires_grad) for weight in weights)
    return tuple(parts)


def _by_traits(layers: Mapping[str, nn.Module]) -> list[frozenset[str]]:
    """Group layers by their plain attributes. An integer that differs in each is a layer's number, and is left out."""
    traits = {path: _traits(layer) for path, layer in layers.items()}
    numbers = {
        name
        for name, value in next(iter(traits.values())).items()
        if type(value) is int and len({each.get(name) for each in traits.values()}) == len(layers)
    }
    groups: dict[Hashable, list[str]] = {}
    for path, own in traits.items():
        groups.setdefault(frozenset(item for item in own.items() if item[0] not in numbers), []).append(path)
    return list(map(frozenset, groups.values()))


def _traits(layer: nn.Module) -> _Traits:
    return {
        (path, name): value
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if type(value) in SCALARS
    }
