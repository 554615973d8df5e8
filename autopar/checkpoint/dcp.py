"""Reads a folder that `torch.distributed.checkpoint` wrote. Each rank reads its own parts."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import CheckpointError
from ..runtime.sharded import ShardedTensor
from ..torch_compat.dcp import read_entries, read_index, unflattened
from . import optimizers
from .group import listed, report_misfits
from .snapshot import digest
from .state import ModelState, innermost

METADATA = ".metadata"
#: What wrappers put into the names of weights.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OF_OPTIMIZER = re.compile(r"(?P<prefix>(?:.*?\.)?)(?P<table>state|param_groups)\.(?P<owner>.+)\.(?P<field>[^.]+)")

#: For each owner, a parameter's name or a number, the stored key of each of its fields.
_Table = dict[str, dict[str, str]]


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


class DcpLoad:
    """One rank's part of such a load. It reads everything before it changes anything."""

    def __init__(self, path: Path, state: ModelState, given: list[Optimizer]) -> None:
        self._path, self._state, self._optimizers = path, state, given
        self._types, self._paths = read_index(path)
        self.extra: Any = None
        self.notes: list[str] = []
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._state_dicts: list[dict[str, Any]] = []

        found = {key: match for key in self._types if (match := _OF_OPTIMIZER.fullmatch(_bare(key)))}
        prefixes = sorted({match["prefix"] for match in found.values() if match["table"] == "param_groups"})
        prefixes.sort(key=len)  # a list's tenth comes after its ninth
        self._stored: dict[str, dict[str, _Table]] = {prefix: {"state": {}, "param_groups": {}} for prefix in prefixes}
        self._rest = set(self._types)
        for key, match in found.items():
            if match["prefix"] in self._stored:
                self._stored[match["prefix"]][match["table"]].setdefault(match["owner"], {})[match["field"]] = key
                self._rest.remove(key)

    def identity(self) -> str:
        return digest([(self._path / METADATA).read_bytes()])

    def read(self, strict: bool) -> None:
        keys, problems = self._weight_keys()
        tensors = {id(tensor): (tensor, keys[name]) for name, tensor in self._state.weights.items() if name in keys}
        missing = [name for name, tensor in self._state.weights.items() if id(tensor) not in tensors]
        missing += self._state.others
        problems += [f"Missing keys: {listed(missing, 50)}."] if missing else []
        if misshapen := [key for t, key in tensors.values() if getattr(self._types[key], "shape", None) != t.shape]:
            raise CheckpointError(
                f"{self._path} does not fit the model. Shapes differ: {listed(misshapen)}.\n"
                "Build the model with the sizes that it was saved with."
            )
        values = read_entries(self._path, {key: torch.empty_like(t.detach()) for t, key in tensors.values()})
        self._weights = [(tensor, values[key]) for tensor, key in tensors.values()]
        if rest := self._read(self._rest):
            self.extra = unflattened(rest, {key: self._paths.get(key, (key,)) for key in rest})
        for index, optimizer in enumerate(self._optimizers):
            self._state_dicts.append(self._read_optimizer(index, optimizer, problems))
        self.notes = report_misfits(self._path, problems, strict)

    def _weight_keys(self) -> tuple[dict[str, str], list[str]]:
        """Find the prefix under which the model lies. Returns the key of each of its names, and what is unexpected."""
        names = {_bare(name): name for name in self._state.weights}
        stored, counts = {_bare(key): key for key in self._rest}, Counter[str]()
        for key in stored:
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
            counts.update(key[:start] for start in starts if key[start:] in names)
        best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
        # One called "model" wins over its siblings, but not from inside another, such as a moving average.
        named = [prefix for prefix in best if not prefix or f".{prefix}".endswith(".model.")]
        best = [one for one in named if all(other.startswith(one.removesuffix("model.")) for other in best)] or best
        if len(best) != 1:
            where = f"them under each of {listed(sorted(best))}" if best else f"only {listed(sorted(stored), 4)}"
            raise CheckpointError(
                f"Cannot tell which of the tensors in {self._path} are this model's: it holds {where}.\n"
                "Name them yourself, with torch.distributed.checkpoint.load({PREFIX: model.state_dict()}, ...)."
            )
        (prefix,) = best
        keys = {name: stored[prefix + bare] for bare, name in names.items() if prefix + bare in stored}
        self._rest -= set(keys.values())
        unexpected = sorted(key for key in self._rest if prefix and _bare(key).startswith(prefix))
        self._rest -= set(unexpected)
        return keys, [f"Unexpected keys: {listed(unexpected, 50)}."] if unexpected else []

    def _read(self, keys: Iterable[str], like: Mapping[str, Tensor] = {}) -> dict[str, Any]:
        """Read entries. One that has the shape of its parameter in `like` is laid out as that is."""
        targets: dict[str, Any] = {}
        for key in keys:
            if (stored := self._types[key]) is None:
                targets[key] = None
            elif key in like and stored.shape == like[key].shape and stored.dim():
                targets[key] = torch.empty_like(like[key].detach(), dtype=stored.dtype)
            else:
                targets[key] = torch.empty_like(stored, device="cpu")
        return read_entries(self._path, targets) if targets else {}

    def _read_optimizer(self, index: int, optimizer: Optimizer, problems: list[str]) -> dict[str, Any]:
        """Return a `state_dict` for an optimizer. The stored one may know its parameters by name or by position."""
        groups = self._state.groups_of(optimizer)
        states, settings = self._by_name(index, [_bare(name) for group in groups for name in group])
        like = {key: p for group in groups for name, p in group.items() for key in states.get(_bare(name), {}).values()}
        values, first = self._read(like, like), 0
        result: dict[str, Any] = {"state": {}, "param_groups": []}
        for own, group in zip(optimizer.param_groups, groups):
            names = list(map(_bare, group))
            if missing := [name for name in names if name not in settings]:
                problems.append(f"Missing from the saved optimizer: {listed(missing)}.")
            options = [settings[name] for name in names if name in settings]
            if len({str(sorted(each.items())) for each in options}) > 1:  # the order depends on who wrote each
                problems.append("The optimizer's parameters are grouped differently from the saved one's.")
                options = []
            numeric = [key for key, value in optimizer.defaults.items() if type(value) in (float, tuple)]
            if options and (lacking := [key for key in numeric if key not in options[0]]):
                kind = type(innermost(optimizer)).__name__
                raise CheckpointError(f"The saved optimizer is no {kind}: it has no {listed(lacking)}.")
            numbers = list(range(first, first := first + len(names)))
            result["param_groups"].append(own | (options[0] if options else {}) | {"params": numbers})
            for number, name in zip(numbers, names):
                if name in states:
                    result["state"][number] = {field: values[key] for field, key in states[name].items()}
        return result

    def _by_name(self, index: int, own: list[str]) -> tuple[_Table, dict[str, dict[str, Any]]]:
        """For each parameter's name, the keys of its state, and its group's settings. `own` are the optimizer's."""
        states: _Table = {}
        settings: dict[str, dict[str, Any]] = {}
        for position, tables in enumerate(self._stored.values()):
            values = self._read(key for fields in tables["param_groups"].values() for key in fields.values())
            groups = {
                owner: {field: values[key] for field, key in fields.items() if field != "param_names"}
                for owner, fields in tables["param_groups"].items()
            }
            members = {owner: group.pop("params", [owner]) for owner, group in groups.items()}
            numbers = sorted(member for each in members.values() for member in each if isinstance(member, int))
            if numbers and len({re.sub(r"\d+", "", prefix) for prefix in self._stored}) > 1:
                raise CheckpointError(
                    f"Cannot tell which of the optimizers in {self._path} is which: {listed(list(self._stored))} know "
                    "their parameters only by position.\nLoad the weights alone, and then each optimizer by its name, "
                    "with torch.distributed.checkpoint.load({NAME: optimizer.state_dict()}, ...) after a first step."
                )
            if numbers and position != index:
                continue
            if numbers and len(numbers) != len(own):
                raise CheckpointError(f"The saved optimizer has {len(numbers)} parameters, and this one {len(own)}.")
            names = dict(zip(map(str, numbers), own))
            for owner, each in members.items():
                settings |= {names.get(str(member), _bare(str(member))): groups[owner] for member in each}
            states |= {names.get(owner, owner): fields for owner, fields in tables["state"].items()}
        return states, settings

    def install_state(self, undo: contextlib.ExitStack) -> None:
        for state_dict, optimizer in zip(self._state_dicts, self._optimizers):
            undo.callback(optimizers.undoing(optimizer))
            optimizer.load_state_dict(state_dict)

    def install_weights(self) -> None:
        for tensor, value in self._weights:
            with torch.inference_mode(tensor.is_inference()):
                if isinstance(tensor, ShardedTensor) and isinstance(value, ShardedTensor):
                    tensor.to_overwrite().copy_(value.local)
                else:
                    tensor.detach().copy_(value)
            torch.autograd.graph.increment_version(tensor)
