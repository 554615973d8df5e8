"""Hugging Face's conventions: the folder of weights, its configuration, and tied and renamed keys."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .sources import Piece, Source
from .tensorfile import MAX_HEADER, damaged, parsing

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


class Pretrained(Source):
    """A safetensors file, or a folder that `save_pretrained` or `export` wrote, under the names that a model uses."""

    def __init__(self, path: Path) -> None:
        super().__init__(path if path.is_dir() else path.parent)
        self._paths = self._listed() if path.is_dir() else [path]
        self._pieces: dict[str, list[Piece]] = {}
        self.specs, self.weights = {}, {}

    def may_read(self, target: Path) -> bool:
        """The hub's cache links each snapshot's files to its `blobs`."""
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
        for path in self._paths:
            file = self.file(path)
            for stored, entry in file.entries.items():
                name = _renamed(model, stored, weights)
                if name in self.specs:
                    raise damaged(path, f"{name!r} is stored twice")
                if name in weights or not _ignored(model, name):
                    self._pieces[name] = [Piece(file, stored, slice(0, entry.spec.numel))]
                    self.specs[name] = entry.spec
        self.weights = {name: name for name in self.specs}

    def pieces(self, key: str, elements: slice) -> Iterable[Piece]:
        return self._pieces[key]


def _renamed(model: Any, name: str, weights: Mapping[str, Tensor]) -> str:
    """A file may come from the base model, and the model have a head; or the reverse."""
    prefix = f"{model.base_model_prefix}." if _is_pretrained(model) else ""
    return next((option for option in (name, prefix + name, name.removeprefix(prefix)) if option in weights), name)


def _ignored(model: Any, name: str) -> bool:
    """Old files hold buffers that models now compute."""
    if not _is_pretrained(model):
        return False
    patterns = [r"rotary_emb\.inv_freq$", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, name) for pattern in patterns)
