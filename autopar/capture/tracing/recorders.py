"""Notices a library's hook in an opaque module that would hand a tensor to the traced code around it.

A model asks for its hidden states by putting a container where its hooks find it, for as long as its forward runs.
Traced code does that only while it is traced, so a hook that runs eagerly would find nothing.
"""

from __future__ import annotations

import types
from collections.abc import Iterable

from torch import nn

from ...torch_compat.modules import forward_hooks_of
from ..guards.authors import Author, author_of, names_in
from ..guards.snapshot import Snapshot
from ..structure import SCALARS
from ..untraceable import Untraceable, current_line


class Recorders:
    """Remembers what the globals of libraries' hooks hold at each call of an opaque module."""

    def __init__(self) -> None:
        self._calls: list[tuple[Snapshot, Untraceable]] = []

    def note(self, path: str, module: nn.Module, callers: Iterable[str]) -> None:
        """Note that traced code calls this opaque module."""
        hooks = (hook for inner in module.modules() for table, _ in forward_hooks_of(inner) for hook in table.values())
        named = {
            name: hook.__globals__.get(name)
            for hook in hooks
            if isinstance(hook, types.FunctionType) and author_of(hook.__globals__.get("__name__")) is Author.FAMILIAR
            for name in names_in(hook.__code__).globals
        }
        if named:
            why = f"collects results through hooks in {path}, which runs eagerly"
            self._calls.append((Snapshot({}, (), named), Untraceable(callers, why, current_line())))

    def check(self) -> None:
        """Raise if a hook could find something that is gone now that the trace has ended."""
        for snapshot, reason in self._calls:
            for change in snapshot.changes():
                asks_for_nothing = type(change.before) is dict and not change.before
                if not isinstance(change.before, SCALARS) and not asks_for_nothing:
                    raise reason
