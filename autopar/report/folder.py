"""The folder of a dump. It may hold the user's own files too, which are never replaced or removed."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

from ..errors import UsageError
from ..locks import try_lock

__all__ = ["MAX_MODELS", "MAX_PLANS", "Folder", "mark"]

#: Each plan after this many replaces the one before it in `plan-latest`.
MAX_PLANS = 8
MAX_MODELS = 16


def mark(name: str) -> str:
    """The mark in the first line of a dump's file. It holds the file's name, so a renamed copy counts as the user's."""
    return f"{name}, written by autopar"


class Folder:
    """Where one model's plans go on one rank. It is locked while in use, so that a second model takes another."""

    def __init__(self, root: str | os.PathLike[str], rank: int) -> None:
        self._plans = 0
        base = Path(root).expanduser().absolute() / (f"rank-{rank}" if rank else "")
        for number in range(1, MAX_MODELS + 1):
            self.path = base / (f"model-{number}" if number > 1 else "")
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"Cannot dump to {self.path}: {error.strerror}. Name another folder.") from error
            if lock := try_lock(self.path):
                self.close = weakref.finalize(self, lock.close)
                return
        raise UsageError(f"{MAX_MODELS} models are dumping to {base} already. Give this one a folder of its own.")

    def write_plan(self, files: Mapping[str, str]) -> Path:
        """Write one plan's files in place of an earlier dump's, and return where."""
        self._plans += 1
        later = [self.path / f"plan-{number}" for number in (*range(2, MAX_PLANS + 1), "latest")]
        target = [self.path, *later][min(self._plans - 1, MAX_PLANS)]
        for name in files:
            if os.path.lexists(target / name) and not _is_ours(target / name):
                raise UsageError(f"The dump would replace your file {target / name}. Name another folder.")
        for folder in (target, *later) if self._plans == 1 else (target,):
            for path in filter(_is_ours, folder.glob("*")):
                path.unlink()
            if folder != target:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        target.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (target / name).write_text(text, encoding="utf-8")
        return target


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or path.suffix not in (".txt", ".dot", ".json", ".html") or not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return os.fsencode(f" {mark(path.name)}") in file.readline(256)
    return False
