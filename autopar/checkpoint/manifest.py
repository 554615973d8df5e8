"""The file that says what a checkpoint holds, and where. Replacing it is what commits a save."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .tensorfile import FileChecksum, Spec, damaged, natural, parsing

FORMAT, VERSION = "autopar-checkpoint", 1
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
    """A tensor that is cut into runs of `rows` rows, which lie in the files of `rank` and the ranks after it."""

    spec: Spec
    rank: int
    rows: int

    def runs(self, elements: slice) -> Iterator[tuple[int, slice]]:
        """Each rank whose run meets these elements of the flattened tensor, and that run."""
        if elements.start < elements.stop:
            total = self.spec.numel
            size = self.rows * (total // self.spec.shape[0]) if self.spec.shape else 1
            for index in range(elements.start // size, -(-elements.stop // size)):
                yield self.rank + index, slice(index * size, min((index + 1) * size, total))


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

    def to_bytes(self) -> bytes:
        body = vars(self) | {
            "tensors": {key: t.spec.to_json() | {"rank": t.rank, "rows": t.rows} for key, t in self.tensors.items()},
            "optimizers": [vars(optimizer) for optimizer in self.optimizers],
        }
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
            return _parse(outer["body"])


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _parse(body: dict[str, Any]) -> Manifest:
    manifest = Manifest(
        shards=body["shards"],
        files=[FileChecksum(*map(natural, seal)) for seal in body["files"]],
        strategy=body["strategy"] and dict(body["strategy"]),
        tensors={k: Stored(Spec.parse(t), natural(t["rank"]), natural(t["rows"])) for k, t in body["tensors"].items()},
        weights=dict(body["weights"]),
        module_state=dict(body["module_state"]),
        optimizers=[
            SavedOptimizer(o["kind"], [(list(names), rest) for names, rest in o["groups"]], dict(o["state"]), o["rest"])
            for o in body["optimizers"]
        ],
        owners={section: list(map(natural, body["owners"][section])) for section in Section},
        configs={name: str(text) for name, text in body["configs"].items()},
        retied=list(body["retied"]),
    )
    ranks = len(manifest.files)
    if not SHARDS.fullmatch(manifest.shards) or not set(manifest.configs) <= set(CONFIGS):
        raise ValueError("it names a file that is no part of a checkpoint")
    if not set(manifest.weights.values()) <= set(manifest.tensors):
        raise ValueError("a weight has no tensor")
    if any(len(owners) != ranks or max(owners) >= ranks for owners in manifest.owners.values()):
        raise ValueError("a rank has no file")
    for key, tensor in manifest.tensors.items():
        if tensor.spec.numel and tensor.rank + -(-(tensor.spec.shape or (1,))[0] // tensor.rows) > ranks:
            raise ValueError(f"a part of {key!r} has no file")
    return manifest
