"""Reads any selection of a stored tensor, from whichever files hold it."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..ir.boxes import Box, halves, intersection, shape_of, slices, volume, whole_box
from .directory import shard_folders
from .manifest import MANIFEST, Manifest, Section, rank_file
from .selection import Selection, all_places, at_places, bounds, places_in
from .tensorfile import BLOCK, CHUNK, FileChecksum, Spec, TensorFile, damaged, memory_of, parsing
from .values import decode

# Open files outlive a save that replaces them meanwhile, but a process may have only so many.
_OPEN_FILES = 256
_PIECES_PER_CHUNK = CHUNK // BLOCK


class Piece(NamedTuple):
    """A box of a stored tensor. It lies in row-major order in a file's tensor, from the element `offset` on."""

    file: TensorFile
    name: str
    box: Box
    offset: int = 0

    @property
    def strides(self) -> list[int]:
        return [math.prod(shape_of(self.box[dim + 1 :])) for dim in range(len(self.box))]

    def span(self, box: Box) -> range:
        """The elements of the file's tensor, from the first of a box within this piece to its last."""
        strides = self.strides
        first = self.offset + sum((inner.start - outer.start) * n for inner, outer, n in zip(box, self.box, strides))
        return range(first, first + 1 + sum((len(indices) - 1) * n for indices, n in zip(box, strides)))


class TensorSource:
    """Stored tensors by key, and the key of each of a model's weights."""

    specs: dict[str, Spec]
    weights: dict[str, str]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[Path, TensorFile] = {}
        self._open: dict[TensorFile, None] = {}

    def pieces(self, key: str, box: Box) -> Iterable[Piece]:
        """The pieces of a stored tensor: at least those that overlap `box`."""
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

    def _reads(self, key: str, wanted: Selection, is_direct: Callable[[Box], bool]) -> Iterator[tuple[Piece, Box]]:
        """Cut a selection's places into boxes of one read each: at most a chunk, unless it needs no scratch memory.

        Columns and short runs are read with all that lies between them, since many small reads would be slower.
        """
        most, everywhere = CHUNK // self.specs[key].dtype.itemsize, all_places(wanted)
        for piece in self.pieces(key, bounds(wanted, everywhere)) if volume(everywhere) else ():

            def is_one_read(places: Box, piece: Piece = piece) -> bool:
                length = len(piece.span(bounds(wanted, places)))
                return length <= most or (length == volume(places) and is_direct(places))

            if volume(overlap := places_in(wanted, piece.box)):
                yield from ((piece, places) for places in halves(overlap, is_one_read))

    def fill(self, key: str, wanted: Selection, target: Tensor) -> None:
        """Copy a selection into a plain tensor of its shape, of any dtype and device."""
        dtype, target, everywhere = self.specs[key].dtype, target.detach(), all_places(wanted)

        def is_direct(places: Box) -> bool:
            return target.is_cpu and target.dtype == dtype and target[slices(places, everywhere)].is_contiguous()

        for piece, places in self._reads(key, wanted, is_direct):
            into, box = target[slices(places, everywhere)], bounds(wanted, places)
            span = piece.span(box)
            direct = len(span) == into.numel() and is_direct(places)
            buffer = into if direct else torch.empty(len(span), dtype=dtype, device="cpu")
            self._use(piece.file).read(piece.name, span.start * dtype.itemsize, memory_of(buffer))
            if not direct:
                values = buffer.as_strided(shape_of(box), piece.strides)
                for dim, indices in enumerate(at_places(wanted, places)):
                    if len(indices) < len(box[dim]):
                        values = values.index_select(dim, torch.tensor(indices, device="cpu") - indices[0])
                into.copy_(values)

    def check(self, key: str, wanted: Selection) -> None:
        """Read what `fill` would read, so that a damaged file raises before anything has changed."""
        size, scratch = self.specs[key].dtype.itemsize, memory_of(torch.empty(BLOCK, dtype=torch.uint8, device="cpu"))
        for piece, places in self._reads(key, wanted, lambda places: True):
            span = piece.span(bounds(wanted, places))
            start, stop = span.start * size, span.stop * size
            while start < stop:
                block = scratch[: min(BLOCK - start % BLOCK, stop - start)]
                self._use(piece.file).read(piece.name, start, block)
                start += len(block)

    def chunks(self, key: str, wanted: Selection) -> Iterator[memoryview]:
        """Yield the bytes of a selection in row-major order, a chunk at a time.

        A read costs a whole block, so a chunk grows with the number of pieces that lie side by side in it.
        """
        dtype, everywhere = self.specs[key].dtype, all_places(wanted)
        if not volume(everywhere):
            return
        first_row = bounds(wanted, tuple(run if dim else run[:1] for dim, run in enumerate(everywhere)))
        abreast = sum(volume(intersection(piece.box, first_row)) > 0 for piece in self.pieces(key, first_row))
        most = CHUNK * max(1, abreast // _PIECES_PER_CHUNK)
        for places in halves(everywhere, lambda places: volume(places) * dtype.itemsize <= most):
            self.fill(key, at_places(wanted, places), chunk := torch.empty(shape_of(places), dtype=dtype, device="cpu"))
            yield memory_of(chunk)

    def tensor(self, key: str) -> Tensor:
        spec = self.specs[key]
        box = whole_box(spec.shape)
        list(self.pieces(key, box))  # no memory for a shape that the files do not bear out
        self.fill(key, box, whole := torch.empty(spec.shape, dtype=spec.dtype, device="cpu"))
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

    def pieces(self, key: str, box: Box) -> Iterator[Piece]:
        stored = self.manifest.tensors[key]

        @functools.cache
        def file_with_part(rank: int) -> TensorFile:
            file = self.file_of(stored.rank + rank)
            spec = file.entries[key].spec if key in file.entries else None
            if not spec or (spec.dtype, spec.numel) != (stored.spec.dtype, stored.grid.elements[rank]):
                raise damaged(file.path, f"it lacks the part of {key!r} that the manifest describes")
            return file

        for cell in stored.grid.cells_meeting(box):
            yield Piece(file_with_part(cell.rank), key, cell.box, cell.offset)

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
            list(self.pieces(key, whole_box(spec.shape)))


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
