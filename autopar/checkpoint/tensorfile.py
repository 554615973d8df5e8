"""Safetensors files, written as a stream and read by ranges, with a checksum for each block if asked."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError

BLOCK = 1 << 20
CHUNK = 16 * BLOCK  # the most that is moved between devices or dtypes at once
CHECKSUMS = "checksums"
MAX_HEADER = 100_000_000  # the format's own limit

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Spec:
    """A stored tensor's dtype and shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> Spec:
        return Spec(tensor.dtype, tuple(tensor.shape))

    @staticmethod
    def parse(entry: Mapping[str, Any]) -> Spec:
        return Spec(DTYPES[entry["dtype"]], tuple(map(natural, entry["shape"])))

    def to_json(self) -> dict[str, Any]:
        return {"dtype": DTYPE_NAMES[self.dtype], "shape": list(self.shape)}

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def blocks(self) -> int:
        return -(-self.nbytes // BLOCK)


class FileChecksum(NamedTuple):
    """What a manifest knows of a file: its size, and the CRC-32 of its header and its table of checksums."""

    size: int
    crc32: int


def natural(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def damaged(path: Path, detail: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {detail}.\nCopy the file again, or use an earlier checkpoint.")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report an error from parsing inside this block as damage to the file at `path`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise damaged(path, f"it does not follow the format ({type(error).__name__}: {str(error)[:200]})") from error


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU. Torch offers them only through NumPy, which is optional."""
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["owner"] = tensor
    return memoryview(array).cast("B")


def tensor_of(data: bytes) -> Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    memory_of(tensor)[:] = data
    return tensor


def chunks_of(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order. Every chunk but the last is a whole number of blocks."""
    flat, step = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1), CHUNK // tensor.itemsize
    for start in range(0, len(flat), step):
        yield memory_of(flat[start : start + step].cpu())


def aligned(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Sort the tensors so that each starts at a multiple of its element's size."""
    return dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))


def write(path: Path, specs: Mapping[str, Spec], chunks: Iterable[memoryview], *, checksums: bool) -> FileChecksum:
    """Write and sync a new file. `chunks` are the tensors' bytes, in the order of `specs`."""
    if checksums:
        specs = {**specs, CHECKSUMS: Spec(torch.uint8, (4 * sum(spec.blocks for spec in specs.values()),))}
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, spec in specs.items():
        entries[name] = spec.to_json() | {"data_offsets": [end, end + spec.nbytes]}
        end += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header, table = struct.pack("<Q", len(text)) + text, bytearray()
    with path.open("xb") as file:
        file.write(header)
        for chunk in chunks:
            for start in range(0, len(chunk), BLOCK):
                block = chunk[start : start + BLOCK]
                if checksums:
                    table += struct.pack("<I", zlib.crc32(block))
                file.write(block)
        file.write(table)
        file.flush()
        os.fsync(file.fileno())
    return FileChecksum(len(header) + end, zlib.crc32(table, zlib.crc32(header)))


class _Entry(NamedTuple):
    spec: Spec
    offset: int
    first_block: int


class TensorFile:
    """Reads a safetensors file, and checks its header. With a `seal`, every byte that is read is checked too."""

    def __init__(self, path: Path, seal: FileChecksum | None = None) -> None:
        self.path = path
        self._file: io.FileIO | None = None
        self._checksums: tuple[int, ...] | None = None
        self._kept: dict[int, memoryview] = {}  # the last block of which only some was wanted, by its number
        self.entries: dict[str, _Entry] = {}
        try:
            with parsing(path):
                self._parse(seal)
        except BaseException:
            self.close()
            raise

    def _parse(self, seal: FileChecksum | None) -> None:
        size = self.path.stat().st_size
        if seal and size != seal.size:
            raise damaged(self.path, f"it has {size:,} bytes, but {seal.size:,} were written")
        prefix = self._bytes(0, 8)
        (length,) = struct.unpack("<Q", prefix)
        if length > min(size - 8, MAX_HEADER):
            raise damaged(self.path, "it does not begin with a whole safetensors header")
        text = self._bytes(8, length)
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        offset, blocks = 8 + length, 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            spec = Spec.parse(entry)
            if [8 + length + edge for edge in entry["data_offsets"]] != [offset, offset + spec.nbytes]:
                raise damaged(self.path, f"the place of {name!r} does not fit its shape")
            self.entries[name] = _Entry(spec, offset, blocks)
            offset, blocks = offset + spec.nbytes, blocks + spec.blocks
        if offset != size:
            raise damaged(self.path, f"it has {size:,} bytes, but its header describes {offset:,}")
        if seal:
            spec, offset, blocks = self.entries.pop(CHECKSUMS)
            table = self._bytes(offset, spec.nbytes)
            if zlib.crc32(table, zlib.crc32(prefix + text)) != seal.crc32 or size - offset != 4 * blocks:
                raise damaged(self.path, "its header or its table of checksums has changed")
            self._checksums = struct.unpack(f"<{blocks}I", table)

    def read(self, name: str, start: int, into: memoryview) -> None:
        """Fill `into` with a tensor's bytes from `start` on."""
        spec, offset, first_block = self.entries[name]
        if self._checksums is None:
            return self._fill(offset + start, into)
        stop = start + len(into)
        for low in range(start - start % BLOCK, stop, BLOCK):
            high, number = min(low + BLOCK, spec.nbytes), first_block + low // BLOCK
            wanted = into[max(low - start, 0) : high - start]
            if (block := self._kept.get(number)) is None:
                block = wanted if len(wanted) == high - low else memoryview(bytearray(high - low))
                self._fill(offset + low, block)
                if zlib.crc32(block) != self._checksums[number]:
                    where = f"bytes {offset + low} to {offset + high}"
                    raise damaged(self.path, f"the checksum of {name!r} fails in {where}")
            if block is not wanted:
                wanted[:] = block[max(start - low, 0) : stop - low]
                self._kept = {number: block}  # the next of many small cells lies in it too

    def tensor(self, name: str) -> Tensor:
        spec = self.entries[name].spec
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        self.read(name, 0, memory_of(tensor))
        return tensor

    def close(self) -> None:
        """Close the file. A later read opens the file again."""
        self._kept = {}
        if self._file:
            self._file.close()
            self._file = None

    def _bytes(self, offset: int, count: int) -> bytearray:
        data = bytearray(count)
        self._fill(offset, memoryview(data))
        return data

    def _fill(self, offset: int, into: memoryview) -> None:
        self._file = self._file or self.path.open("rb", buffering=0)
        self._file.seek(offset)
        while into:
            count = self._file.readinto(into[:CHUNK])
            if not count:
                raise damaged(self.path, "it ends too early")
            into = into[count:]
