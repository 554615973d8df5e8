"""Reads any range of a stored tensor, from whichever files hold it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from .directory import shard_folders
from .manifest import MANIFEST, Manifest, Section, rank_file
from .tensorfile import BLOCK, CHUNK, FileChecksum, Spec, TensorFile, damaged, memory_of, parsing
from .values import decode

# Open files outlive a save that replaces them meanwhile, but a process may have only so many.
_OPEN_FILES = 256


class Piece(NamedTuple):
    """A tensor in a file, and the elements of a flattened whole that it holds."""

    file: TensorFile
    name: str
    elements: slice


class TensorSource:
    """Stored tensors by key, and the key of each of a model's weights."""

    specs: dict[str, Spec]
    weights: dict[str, str]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[Path, TensorFile] = {}
        self._open: dict[TensorFile, None] = {}

    def pieces(self, key: str, elements: slice) -> Iterable[Piece]:
        """The pieces of a stored tensor, in order: at least those that overlap `elements`."""
        raise NotImplementedError

    def may_read(self, target: Path) -> bool:
        return target.is_relative_to(self.path.resolve())

    def inside(self, path: Path) -> Path:
        if not self.may_read(path.resolve()):
            raise CheckpointError(f"{path} leads outside {self.path}, so it is not read. Put the file itself there.")
        if not path.is_file():
            raise CheckpointError(f"{self.path} is incomplete: {path} is missing.\nCopy the whole directory again.")
        return path

    def file(self, path: Path, seal: FileChecksum | None = None) -> TensorFile:
        if path not in self._files:
            self._files[path] = TensorFile(self.inside(path), seal)
        return self._use(self._files[path])

    def _use(self, file: TensorFile) -> TensorFile:
        self._open[file] = None
        if len(self._open) > _OPEN_FILES:
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.close()
        return file

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _spans(self, key: str, elements: slice) -> Iterator[tuple[Piece, int, int]]:
        for piece in self.pieces(key, elements):
            start, stop = max(elements.start, piece.elements.start), min(elements.stop, piece.elements.stop)
            if start < stop:
                yield piece, start, stop

    def _read(self, key: str, start: int, into: memoryview) -> None:
        size = self.specs[key].dtype.itemsize
        for piece, low, high in self._spans(key, slice(start, start + len(into) // size)):
            part = into[(low - start) * size : (high - start) * size]
            self._use(piece.file).read(piece.name, (low - piece.elements.start) * size, part)

    def blocks(self, key: str, elements: slice | None = None) -> Iterator[memoryview]:
        """Yield the bytes of these elements. Each block overwrites the one before."""
        spec = self.specs[key]
        size, scratch = spec.dtype.itemsize, memory_of(torch.empty(BLOCK, dtype=torch.uint8, device="cpu"))
        for piece, low, high in self._spans(key, elements or slice(0, spec.numel)):
            start, stop = (low - piece.elements.start) * size, (high - piece.elements.start) * size
            while start < stop:
                block = scratch[: min(BLOCK - start % BLOCK, stop - start)]
                self._use(piece.file).read(piece.name, start, block)
                start += len(block)
                yield block

    def fill(self, key: str, start: int, target: Tensor) -> None:
        """Copy elements from `start` on into a plain tensor, of any dtype and device."""
        dtype, target = self.specs[key].dtype, target.detach()
        if not target.is_contiguous():
            self.fill(key, start, dense := torch.empty(target.shape, dtype=dtype, device="cpu"))
            target.copy_(dense)
        elif target.is_cpu and target.dtype == dtype:
            self._read(key, start, memory_of(target))
        else:
            for part in target.view(-1).split(CHUNK // dtype.itemsize):
                self.fill(key, start, dense := torch.empty(len(part), dtype=dtype, device="cpu"))
                part.copy_(dense)
                start += len(part)

    def tensor(self, key: str) -> Tensor:
        spec = self.specs[key]
        list(self.pieces(key, slice(0, spec.numel)))  # no memory for a shape that the files do not bear out
        self.fill(key, 0, whole := torch.empty(spec.shape, dtype=spec.dtype, device="cpu"))
        return whole


class Checkpoint(TensorSource):
    """Reads a directory that `save` wrote."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not (path / MANIFEST).exists():
            raise CheckpointError(_why_absent(path))
        self.manifest = Manifest.read(self.inside(path / MANIFEST))
        self.specs = {key: stored.spec for key, stored in self.manifest.tensors.items()}
        self.weights = self.manifest.weights

    def file_of(self, rank: int) -> TensorFile:
        return self.file(self.path / self.manifest.shards / rank_file(rank), self.manifest.files[rank])

    def pieces(self, key: str, elements: slice) -> Iterator[Piece]:
        stored = self.manifest.tensors[key]
        for rank, run in stored.runs(elements):
            file = self.file_of(rank)
            spec = file.entries[key].spec if key in file.entries else None
            if not spec or (spec.dtype, spec.numel) != (stored.spec.dtype, run.stop - run.start):
                raise damaged(file.path, f"it lacks the part of {key!r} that the manifest describes")
            yield Piece(file, key, run)

    def value(self, tree: Any, fetch: Callable[[str, str], Tensor]) -> Any:
        with parsing(self.path / MANIFEST):
            return decode(tree, fetch)

    def section(self, section: Section, rank: int, device: torch.device) -> Any:
        """Read what `rank` saved in a section. Tensors that were on this kind of device return to it."""
        owner = self.manifest.owners[section][rank]
        if section is Section.BUFFERS and not owner:
            return {}
        file = self.file_of(owner)

        def fetch(key: str, kind: str) -> Tensor:
            tensor = self.tensor(key) if key in self.specs else file.tensor(key)
            return tensor.to(device) if kind == device.type else tensor

        with parsing(file.path):
            return decode(json.loads(bytes(memory_of(file.tensor(f"{section}.json")))), fetch)

    def verify(self, advance: Callable[[int], object]) -> None:
        """Check every byte, and tell `advance` how many are done since its last call."""
        scratch = memoryview(bytearray(BLOCK))
        for rank, seal in enumerate(self.manifest.files):
            file = self.file_of(rank)
            for name, entry in file.entries.items():
                for start in range(0, entry.spec.nbytes, BLOCK):
                    file.read(name, start, block := scratch[: entry.spec.nbytes - start])
                    advance(len(block))
            advance(seal.size - sum(entry.spec.nbytes for entry in file.entries.values()))
        for key, spec in self.specs.items():
            list(self.pieces(key, slice(0, spec.numel)))


def _why_absent(path: Path) -> str:
    if not path.exists():
        return f"There is no checkpoint at {path}: it does not exist."
    if not path.is_dir():
        return f"{path} is a file. Give the directory that autopar.save wrote."
    if shard_folders(path):
        return (
            f"The checkpoint at {path} is incomplete: it has no {MANIFEST}, so its save never finished.\n"
            "Use an earlier checkpoint. Saving to this path again is safe."
        )
    if below := sorted(path.glob(f"*/{MANIFEST}")):
        return f"{path} is not a checkpoint, but holds {len(below)}. Give one of them, such as {below[-1].parent}."
    return f"There is no checkpoint at {path}, or an incomplete one: it has no {MANIFEST}. Pickles are never read."
