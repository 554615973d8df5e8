"""Hugging Face's conventions: the folder of weights, its configuration, and tied and renamed keys."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ir.boxes import Box, boxes_of_run, volume, whole_box
from ..torch_compat.tensors import base_of
from .sources import Piece, TensorSource
from .tensorfile import MAX_HEADER, Spec, TensorFile, damaged, parsing

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def _is_pretrained(model: Any) -> bool:
    return hasattr(type(model), "base_model_prefix") and hasattr(getattr(model, "config", None), "to_json_string")


def configs(model: Any) -> dict[str, str]:
    """The files that `from_pretrained` needs beside the weights."""
    if not _is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def retied(model: Any, weights: Mapping[str, Tensor]) -> list[str]:
    """The names that `from_pretrained` ties to others again, and so does not expect in a file."""
    ties = getattr(model, "all_tied_weights_keys", {}) if _is_pretrained(model) else {}
    return [name for name, to in ties.items() if name in weights and weights[name] is weights.get(to) and name != to]


def holds_weights(path: Path) -> bool:
    return (
        path.suffix.lower() == ".safetensors" if path.is_file() else any((path / n).exists() for n in (WEIGHTS, INDEX))
    )


class Pretrained(TensorSource):
    """A safetensors file, or a folder that `save_pretrained` or `export` wrote, under the names that a model uses."""

    def __init__(self, path: Path) -> None:
        super().__init__(path if path.is_dir() else path.parent)
        self._paths = self._listed() if path.is_dir() else [path]
        self._pieces: dict[str, list[Piece]] = {}
        self.specs, self.weights = {}, {}

    def may_read(self, target: Path) -> bool:
        """Whether `target` is in the folder, or in the `blobs` to which the hub's cache links a snapshot's files."""
        root = self.path.resolve()
        caches = [folder.parent / "blobs" for folder in root.parents if folder.name == "snapshots"]
        return target.is_relative_to(root) or target.parent in caches

    def _listed(self) -> list[Path]:
        if (self.path / WEIGHTS).exists():
            return [self.path / WEIGHTS]
        index = self.inside(self.path / INDEX)
        if index.stat().st_size > MAX_HEADER:
            raise damaged(index, f"an index has at most {MAX_HEADER:,} bytes")
        with parsing(index):
            return [self.path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]

    def match(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Read the headers, and give the tensors the model's names."""
        found: dict[str, tuple[TensorFile, str]] = {}
        split = _as_saved(model, weights) if _is_pretrained(model) else {}
        known = {*weights, *(name for parts in split.values() for name in parts)}
        for path in self._paths:
            file = self.file(path)
            for stored in file.entries:
                if (name := _renamed(model, stored, known)) in found:
                    raise damaged(path, f"{name!r} is stored twice")
                if name in known or not _ignored(model, name):
                    found[name] = file, stored
        specs = {name: file.entries[stored].spec for name, (file, stored) in found.items()}
        for name, parts in split.items():
            dtypes = {specs[n].dtype if n in found and specs[n].shape == v.shape else None for n, v in parts.items()}
            if name not in found and len(dtypes) == 1 and (dtype := dtypes.pop()):
                self._pieces[name] = [piece for n, view in parts.items() for piece in _pieces(*found.pop(n), view)]
                self.specs[name] = Spec(dtype, tuple(weights[name].shape))
        for name, place in found.items():
            self._pieces[name], self.specs[name] = [Piece(*place, whole_box(specs[name].shape))], specs[name]
        self.weights = {name: name for name in self.specs}

    def pieces(self, key: str, box: Box) -> Iterable[Piece]:
        return self._pieces[key]


class _KeepViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **(kwargs or {}))


def _pieces(file: TensorFile, name: str, view: Tensor) -> Iterator[Piece]:
    """Yield the pieces of a weight that a file's tensor holds, given as a contiguous view of that weight."""
    whole, start, offset = base_of(view), int(view.storage_offset()), 0
    for box in boxes_of_run(whole.shape, start, start + view.numel()):
        yield Piece(file, name, box, offset)
        offset += volume(box)


def _as_saved(model: Any, weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The runs into which `save_pretrained` cuts each weight, such as one for each expert, by their stored names.

    Its conversion runs on meta tensors, and the views that come out say where each run lies. A weight that it
    transposes or merges is left out.
    """
    from transformers.core_model_loading import revert_weight_conversion

    wholes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in weights.items()}
    names = {id(whole): name for name, whole in wholes.items()}
    with _KeepViews():
        views = revert_weight_conversion(model, dict(wholes))
    split: dict[str, dict[str, Tensor]] = {}
    for stored, view in sorted(views.items(), key=lambda item: item[1].storage_offset()):
        if (name := names.get(id(base_of(view)))) and view.is_contiguous():
            split.setdefault(name, {})[stored] = view
    return {n: parts for n, parts in split.items() if sum(v.numel() for v in parts.values()) == wholes[n].numel()}


def _renamed(model: Any, name: str, known: Container[str]) -> str:
    """The model's name for a stored tensor.

    A file may come from the base model and the model have a head, or the reverse; or it may use very old names.
    """
    if name in known or not _is_pretrained(model):
        return name
    prefix = f"{model.base_model_prefix}."
    modern = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return next((option for option in (modern, prefix + modern, modern.removeprefix(prefix)) if option in known), name)


def _ignored(model: Any, name: str) -> bool:
    """Whether a stored tensor that the model lacks is skipped. Old files hold buffers that models now compute."""
    if not _is_pretrained(model):
        return False
    patterns = [r"rotary_emb\.inv_freq$", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, name) for pattern in patterns)
