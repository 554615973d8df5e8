"""The file that says what a checkpoint holds, and where. Replacing it is what commits a save."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .grid import Grid
from .tensorfile import FileChecksum, Spec, damaged, natural, parsing

FORMAT, VERSION = "autopar-checkpoint", 2
MANIFEST = "autopar-checkpoint.json"
SHARDS = re.compile(r"shards-[0-9a-f]{16}")
CONFIGS = ("config.json", "generation_config.json")
MAX_MANIFEST = 1 << 30


def rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


class Section(StrEnum):
    """A kind of state that may differ between ranks. Ranks that have the same value share one copy."""

    RANDOM = "random"
    EXTRA = "extra"
    BUFFERS = "buffers"


@dataclass(frozen=True)
class Stored:
    """A tensor whose cells lie in the files of `rank` and the ranks after it."""

    spec: Spec
    rank: int
    grid: Grid


@dataclass(frozen=True)
class SavedOptimizer:
    """One optimizer's entry in a manifest."""

    kind: str
    groups: list[tuple[list[str], Any]]  # the parameters' names, and the encoded options
    state: dict[str, Any]  # encoded, by parameter name
    rest: Any  # the other entries of its `state_dict`, encoded


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's index: what it holds, and in which rank's file."""

    shards: str
    files: list[FileChecksum]  # one for each rank
    strategy: dict[str, Any] | None  # for people only
    tensors: dict[str, Stored]
    weights: dict[str, str]  # the key in `tensors` of each parameter and buffer; tied names have the same
    module_state: dict[str, Any]  # the other entries of the model's `state_dict`, encoded
    optimizers: list[SavedOptimizer]
    owners: dict[Section, list[int]]  # for each rank, whose file holds its section
    configs: dict[str, str]  # the files that an export puts beside the weights
    retied: list[str]  # the names that an export leaves out
    version: int = VERSION  # of the file that it was read from

    def to_bytes(self) -> bytes:
        numbers: dict[Grid, int] = {}
        tensors = {
            key: stored.spec.to_json() | {"rank": stored.rank, "grid": numbers.setdefault(stored.grid, len(numbers))}
            for key, stored in self.tensors.items()
        }
        body = vars(self) | {
            "tensors": tensors,
            "grids": [{"cuts": grid.cuts, "ranks": grid.ranks} for grid in numbers],
            "optimizers": [vars(optimizer) for optimizer in self.optimizers],
        }
        del body["version"]
        return _compact({"format": FORMAT, "version": VERSION, "crc32": zlib.crc32(_compact(body)), "body": body})

    @staticmethod
    def read(path: Path) -> Manifest:
        if path.stat().st_size > MAX_MANIFEST:
            raise damaged(path, f"a manifest has at most {MAX_MANIFEST:,} bytes")
        with parsing(path):
            outer = json.loads(path.read_bytes())
            if outer["format"] != FORMAT or not natural(outer["version"]):
                raise ValueError("it is not a manifest")
            if outer["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has format version {outer['version']}, and this autopar reads up to version {VERSION}.\n"
                    "Upgrade autopar."
                )
            if zlib.crc32(_compact(outer["body"])) != outer["crc32"]:
                raise damaged(path, "its checksum fails")
            return _parse(outer["body"], outer["version"])


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _tensors(body: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    grids = [Grid.parse(grid) for grid in body["grids"]]
    for key, entry in body["tensors"].items():
        yield key, Stored(Spec.parse(entry), natural(entry["rank"]), grids[natural(entry["grid"])])


def _tensors_of_version_1(body: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    """Version 1 has no grids. It cuts each tensor into runs of `rows` rows, on consecutive ranks."""
    chunked = functools.cache(Grid.chunked)
    for key, entry in body["tensors"].items():
        spec, rows = Spec.parse(entry), natural(entry["rows"])
        if not spec.numel:
            rows = max(spec.shape[0], 1)
        elif spec.shape and spec.shape[0] > rows * len(body["files"]):
            raise ValueError(f"a part of {key!r} has no file")
        yield key, Stored(spec, natural(entry["rank"]), chunked(spec.shape, 0, rows))


def _parse(body: dict[str, Any], version: int) -> Manifest:
    manifest = Manifest(
        shards=body["shards"],
        files=[FileChecksum(*map(natural, seal)) for seal in body["files"]],
        strategy=body["strategy"] and dict(body["strategy"]),
        tensors=dict(_tensors_of_version_1(body) if version == 1 else _tensors(body)),
        weights=dict(body["weights"]),
        module_state=dict(body["module_state"]),
        optimizers=[
            SavedOptimizer(o["kind"], [(list(names), rest) for names, rest in o["groups"]], dict(o["state"]), o["rest"])
            for o in body["optimizers"]
        ],
        owners={section: list(map(natural, body["owners"][section])) for section in Section},
        configs={name: str(text) for name, text in body["configs"].items()},
        retied=list(body["retied"]),
        version=version,
    )
    ranks = len(manifest.files)
    if not SHARDS.fullmatch(manifest.shards) or not set(manifest.configs) <= set(CONFIGS):
        raise ValueError("it names a file that is no part of a checkpoint")
    if not set(manifest.weights.values()) <= set(manifest.tensors):
        raise ValueError("a weight has no tensor")
    if any(len(owners) != ranks or max(owners) >= ranks for owners in manifest.owners.values()):
        raise ValueError("a rank has no file")
    for key, tensor in manifest.tensors.items():
        if tensor.grid.shape != tensor.spec.shape:
            raise ValueError(f"the grid of {key!r} does not fit its shape")
        if tensor.spec.numel and tensor.rank + max(tensor.grid.ranks) >= ranks:
            raise ValueError(f"a part of {key!r} has no file")
    return manifest
