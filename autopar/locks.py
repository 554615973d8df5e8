"""Locks on folders, between processes."""

from __future__ import annotations

import contextlib
from pathlib import Path

import filelock

LOCK = ".autopar-lock"


def try_lock(folder: Path) -> contextlib.ExitStack | None:
    """Lock a folder until the result is closed, or return None if another holds it.

    On a file system that has no locks, nobody is kept out: a marker file would outlive a crash.
    """
    lock, held = filelock.FileLock(folder / LOCK, 0, thread_local=False, fallback_to_soft=False), contextlib.ExitStack()
    try:
        held.enter_context(lock)
    except filelock.Timeout:
        return None
    except (OSError, NotImplementedError):
        pass  # if the folder cannot be written either, the first write says so
    return held
