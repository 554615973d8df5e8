"""Replaces the checkpoint in a directory atomically. One rank does this for all."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path

from ..errors import CheckpointError
from ..locks import try_lock
from .manifest import MANIFEST, SHARDS, Manifest, rank_file

NOT_SHARED = "All ranks must save to one directory, on a file system that they share."


def sync_directory(path: Path) -> None:
    """Make a directory's entries durable, where it can be opened. Windows opens none."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Make a directory and its parents, and sync them so that they survive a loss of power."""
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{path} is a file, and a directory is needed. Choose another path.")
    if not path.exists():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)


def write_synced(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def shard_folders(path: Path) -> list[Path]:
    return [entry for entry in path.iterdir() if SHARDS.fullmatch(entry.name) and not entry.is_symlink()]


class Replacement:
    """Replaces a directory's checkpoint.

    New shards go in a folder of their own, and count only once the manifest names it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock: contextlib.ExitStack | None = None

    def begin(self) -> str:
        """Lock the directory, make a folder for the new shards, and return its name."""
        make_directory(self._path)
        self._lock = try_lock(self._path)
        if self._lock is None:
            raise CheckpointError(
                f"Another process is saving to {self._path}. Give each job its own path, and save a model that "
                "is not compiled from one rank only."
            )
        self._sweep()
        name = f"shards-{secrets.token_hex(8)}"
        (self._path / name).mkdir()
        return name

    def commit(self, manifest: Manifest) -> None:
        folder = self._path / manifest.shards
        if unseen := {rank_file(rank) for rank in range(len(manifest.files))} - set(os.listdir(folder)):
            raise CheckpointError(f"Rank 0 cannot see {folder / min(unseen)}. {NOT_SHARED}")
        write_synced(folder / MANIFEST, manifest.to_bytes())
        sync_directory(folder)
        sync_directory(self._path)
        os.replace(folder / MANIFEST, self._path / MANIFEST)
        sync_directory(self._path)

    def end(self) -> None:
        """Remove the old shards after a commit, or the new ones after a failure."""
        if self._lock:
            with self._lock:
                self._sweep()
            self._lock = None

    def _sweep(self) -> None:
        """Remove the shards that the manifest does not name, and no file that a save would not have written."""
        try:
            current = Manifest.read(self._path / MANIFEST).shards
        except FileNotFoundError:
            current = None
        except (CheckpointError, OSError):
            return  # any folder may be the one that counts
        with contextlib.suppress(OSError):
            for folder in shard_folders(self._path):
                if folder.name != current:
                    sync_directory(self._path)  # or a loss of power could bring back a manifest that names it
                    with contextlib.suppress(OSError):
                        for file in [*folder.glob("rank-*.safetensors"), folder / MANIFEST]:
                            file.unlink(missing_ok=True)
                        folder.rmdir()
