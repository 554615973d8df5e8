"""The kinds of place that hold Python state, each read and written like a dict, and a record of what one held."""

from __future__ import annotations

import contextvars
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_compat.modules import HOOKS
from ..state import MISSING, Slot, StateSource
from ..structure import SCALARS, flatten, has_symbols, same
from .equivalence import is_self_contained

GLOBALS, LIBRARY = "<globals>", "<a library's globals>"


class Change(NamedTuple):
    """A slot whose value has changed, and the sources through which it is reached."""

    sources: frozenset[StateSource]
    slot: Slot
    before: Any
    after: Any

    @property
    def initialises(self) -> bool:
        """Whether this may happen only once: a first value, an entry in a global cache, or a library's new hook."""
        table = self.slot.container
        if not isinstance(table, dict):
            return False
        if self.before is MISSING and is_self_contained(self.after) and any(s.attribute in HOOKS for s in self.sources):
            return all(type(key) is int for key in table) and list(table) == sorted(table)  # none was put in front
        if all(source.attribute == GLOBALS for source in self.sources):
            tensors, structure = flatten(self.after)
            return not tensors and not has_symbols(structure)
        return (self.before is None or self.before is MISSING) and isinstance(self.after, SCALARS)

    def is_among(self, changes: Iterable[Change]) -> bool:
        """Whether one of these is a change in the same place."""
        return any(other.slot.container is self.slot.container and other.slot.key == self.slot.key for other in changes)


class Attributes:
    """A class's own attributes, or an object's slots."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, key: str) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner)[key]
        try:
            return object.__getattribute__(self.owner, key)
        except AttributeError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        (setattr if isinstance(self.owner, type) else object.__setattr__)(self.owner, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self.owner, key)


class Contents:
    """The bytes of an array, of a tensor on the host, or of another buffer, as one entry."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, key: str) -> bytes:
        if isinstance(self.array, Tensor):
            return repr(self.array.tolist()).encode()
        return bytes(self.array.tobytes() if hasattr(self.array, "flat") else memoryview(self.array))

    def __setitem__(self, key: str, value: bytes) -> None:
        if hasattr(self.array, "flat"):
            self.array.flat = sys.modules["numpy"].frombuffer(value, self.array.dtype)
        elif isinstance(self.array, bytearray):
            self.array[:] = value
        elif not isinstance(self.array, torch.Tensor):  # a trace writes no real tensor
            memoryview(self.array).cast("B")[:] = value


class Cell:
    """A closure's variable, as one entry."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, key: str) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self.cell.cell_contents = value

    def __delitem__(self, key: str) -> None:
        del self.cell.cell_contents


class ContextValue:
    """A context variable's value, as one entry."""

    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        self.variable = variable

    def __getitem__(self, key: str) -> Any:
        return self.variable.get()

    def __setitem__(self, key: str, value: Any) -> None:
        self.variable.set(value)

    def __delitem__(self, key: str) -> None:
        """Only the token of its `set` could unset it."""


@dataclass
class Record:
    """A container and what it held. If `whole`, it is a dict, list, deque or set, and new entries count too."""

    container: Any
    before: dict[Any, Any]
    whole: bool
    sources: set[StateSource] = field(default_factory=set)
    module: str | None = None  # set for a module's own attributes, each of which is a source of its own
    of_script: bool = False  # the attributes of an object whose class has no library's code

    def now(self) -> Mapping[Any, Any]:
        if self.whole:
            return entries(self.container)
        if isinstance(self.container, dict) or self.container is os.environ:
            return {key: self.container.get(key, MISSING) for key in self.before}
        return {key: Slot(self.container, key).get() for key in self.before}

    def changes(self) -> Iterator[Change]:
        now, before = self.now(), self.before
        if (
            len(now) == len(before)
            and all(map(operator.is_, now.values(), before.values()))
            and now.keys() == before.keys()
        ):
            return
        changed = [key for key in {**before, **now} if not same(before.get(key, MISSING), now.get(key, MISSING))]
        if not changed and self.module is None and isinstance(self.container, dict):  # code may loop over it
            changed = [key for key, other in zip(before, now) if key != other]
        for key in changed:
            sources = self.sources if self.module is None else {StateSource(self.module, key)}
            yield Change(frozenset(sources), Slot(self.container, key), before.get(key, MISSING), now.get(key, MISSING))

    def restore(self, stays: Callable[[Change], bool]) -> None:
        """Undo the changes, but for those that may stay. A list or a set is put back whole."""
        undone = [change for change in self.changes() if not stays(change)]
        if not self.whole or self.of_script:
            for change in undone:
                change.slot.set(change.before)
        elif undone:
            self.container.clear()
            if isinstance(self.container, dict | set):
                self.container.update(self.before)
            else:
                self.container.extend(self.before.values())


class Watch:
    """Tells quickly which records may have changed, by comparing all their dicts in one sweep."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._all = list(records)
        filled = [record for record in self._all if record.before]
        self._empty = [record.container for record in self._all if record.whole and not record.before]
        swept = [record for record in filled if record.whole and type(record.container) is dict]
        self._others = [record for record in filled if not (record.whole and type(record.container) is dict)]
        self._dicts = [record.container for record in swept]
        self._lengths = [len(record.before) for record in swept]
        self._keys = [key for record in swept for key in record.before]
        self._values = [value for record in swept for value in record.before.values()]

    def suspects(self) -> list[Record]:
        is_same = (
            not any(self._empty)
            and list(map(len, self._dicts)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(map(dict.values, self._dicts)), self._values))
            and all(map(operator.is_, chain.from_iterable(self._dicts), self._keys))
        )
        return self._others if is_same else self._all


def entries(container: Any) -> Mapping[Any, Any]:
    """A dict, list, deque or set as a mapping."""
    if isinstance(container, dict):
        return container
    return dict.fromkeys(container, True) if isinstance(container, set) else dict(enumerate(container))
