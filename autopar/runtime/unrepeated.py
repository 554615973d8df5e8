"""Finds the meta tensors whose initial values were set in a way that no initialiser repeats."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from ..capture.state import Slot
from ..torch_compat.tensors import version_of
from .constructors import Constructor, is_transformers_model

Constructors = Callable[[type], Constructor]


class Audit:
    """Compares the writes that each meta tensor has counted with those that the initialisers make."""

    def __init__(self, model: nn.Module, slots: Mapping[str, Slot], names: list[str], read: Constructors) -> None:
        self._modules, self._slots, self._read = dict(model.named_modules()), slots, read
        self._places: dict[Tensor, list[str]] = {}
        self._held: dict[nn.Module, list[str]] = {}
        self._counted: dict[str, int] = {}
        for name in names:
            if not (tensor := slots[name].get()).is_inference():
                self._counted[name] = version_of(tensor)
                self._places.setdefault(tensor, []).append(name)
                self._held.setdefault(self._lineage(name)[-1], []).append(name)
        self._stand_ins: dict[str, Tensor] = {}
        self._by_owner: dict[str, float] = {}
        self._unknown: set[nn.Module] = set()

    def unrepeated(self, run: Callable[[nn.Module, str | None], None]) -> list[str]:
        """Rehearse the initialisers, and name the tensors whose values they would not repeat.

        Call with stand-ins in all slots. `run(module, step)` takes one of a constructor's steps.
        """
        self._stand_ins = {name: slot.get() for name, slot in self._slots.items()}
        self._rehearse(self._modules[""], run)
        return [name for tensor, names in self._places.items() if self._is_unrepeated(tensor, names) for name in names]

    def tied_before_filled(self) -> list[str]:
        """After `unrepeated`: the places of those tied tensors that their layers' parents fill through every name."""
        found = []
        for tensor, names in self._places.items():
            parents = (parent for name in names for parent in self._lineage(name)[:-1])
            resets_later = any(self._read(type(parent)).resets_later for parent in parents)
            if len(names) > 1 and (resets_later or version_of(tensor) == self._expected_writes(names)):
                found += names
        return found

    def _rehearse(self, module: nn.Module, run: Callable[[nn.Module, str | None], None]) -> None:
        for child in module.children():
            self._rehearse(child, run)
        for step in self._read(type(module)).steps:
            try:
                run(module, step)
            except Exception:  # it needs values, so the constructor did not run it either
                self._unknown.update(module.modules())
            if step is None:
                self._by_owner |= {name: self._writes(name) for name in self._held.get(module, ())}

    def _writes(self, name: str) -> float:
        """How often the initialisers have written to a slot. One that assigns to it accounts for anything."""
        stand_in = self._stand_ins[name]
        return version_of(stand_in) if self._slots[name].get() is stand_in else math.inf

    def _expected_writes(self, names: list[str]) -> float:
        """The writes expected of a tensor in these places. Of the layers that share it, only its maker fills it."""
        owners = [self._by_owner[name] for name in names]
        return sum(map(self._writes, names)) - sum(owners) + max(owners)

    def _is_unrepeated(self, tensor: Tensor, names: list[str]) -> bool:
        lineages = [self._lineage(name) for name in names]
        holders = [module for lineage in lineages for module in lineage]
        constructors = [self._read(type(module)) for module in holders]
        users = [constructor for constructor in constructors if not constructor.of_library]
        if isinstance(tensor, nn.Parameter) and any(constructor.writes_uncounted for constructor in users):
            return True
        totals, owners = [self._writes(name) for name in names], [self._by_owner[name] for name in names]
        if math.inf in totals or self._unknown.intersection(holders):
            return False
        counted = version_of(tensor)
        if counted < min(owners):  # the layer's own writes are missing too, so it is a copy or a replacement
            replaced = isinstance(tensor, nn.Parameter) and self._is_original(holders[-1])  # a cast replaces buffers
            if replaced and not any(is_transformers_model(type(each)) for each in holders):
                return True
            return any(constructor.writes or constructor.may_replace(holders[-1]) for constructor in users)
        if any(self._left_to_transformers(tensor, lineage) for lineage in lineages):
            return False
        expected = self._expected_writes(names)
        applied = any(any(constructor.steps) for constructor in users)
        # With too few writes, a layer came after `apply`, and would now be initialised by it.
        return counted > expected or (applied and counted == max(owners) < expected)

    def _is_original(self, layer: nn.Module) -> bool:
        """Whether one of a layer's own tensors has counted the layer's writes, which those of a copy have not."""
        return any(self._counted[name] >= self._writes(name) > 0 for name in self._held[layer])

    def _left_to_transformers(self, tensor: Tensor, lineage: list[nn.Module]) -> bool:
        """Whether more writes may be ones that a transformers model's `_init_weights` repeats."""
        models = [module for module in lineage if is_transformers_model(type(module))]
        if not models:
            return False
        if not type(lineage[-1]).__module__.startswith("torch."):  # only torch's layers fill themselves
            return True
        if any(vars(each).get("_is_hf_initialized") for each in (tensor, lineage[-1])):
            return True
        if any(constructor.of_library and constructor.writes for constructor in map(self._read, map(type, lineage))):
            return True
        return any(lineage[-1] is resizable for model in models for resizable in _embeddings(model))

    def _lineage(self, name: str) -> list[nn.Module]:
        """The modules from the model down to the one that holds a tensor."""
        parts = name.split(".")
        return [self._modules[path] for end in range(len(parts)) if (path := ".".join(parts[:end])) in self._modules]


def _embeddings(model: nn.Module) -> Iterator[object]:
    for method in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(NotImplementedError, AttributeError):
            yield getattr(model, method)()
