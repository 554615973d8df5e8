"""Finds the Python state that a model's code can reach, notices that it changed, and puts it back."""

from __future__ import annotations

import argparse
import collections
import dis
import functools
import inspect
import operator
import random
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..torch_compat.modules import BUFFERS, CHILDREN, HOOKS, PARAMETERS
from .state import MISSING, Slot, Source
from .structure import SCALARS, same

#: How far from a module's attribute the search goes, and the longest container that it opens.
MAX_DEPTH, MAX_ITEMS = 6, 10_000

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", PARAMETERS, BUFFERS, CHILDREN, *HOOKS}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)


class Change(NamedTuple):
    sources: frozenset[Source]
    slot: Slot
    before: Any
    after: Any

    @property
    def initialises(self) -> bool:
        """Whether a setting got its first value, as a model that works out its kind of loss on first use does."""
        unset = self.before is None or self.before is MISSING
        return unset and isinstance(self.slot.container, dict) and isinstance(self.after, SCALARS)


class _ClassAttributes:
    """A class's attributes, as a dict that can be written."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __getitem__(self, key: str) -> Any:
        return vars(self.cls)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.cls, key, value)


class _Contents:
    """An array's contents, as a dict with one entry."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, key: str) -> bytes:
        return bytes(self.array.tobytes())

    def __setitem__(self, key: str, value: bytes) -> None:
        self.array.flat = sys.modules["numpy"].frombuffer(value, self.array.dtype)


class _Cell:
    """A closure's variable, as a dict with one entry."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, key: str) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self.cell.cell_contents = value


@dataclass
class _Watch:
    """A container and what it held. If `whole`, it is a dict, list, deque or set, and new entries count too."""

    container: Any
    before: dict[Any, Any]
    whole: bool
    sources: set[Source] = field(default_factory=set)
    module: str | None = None  # set for a module's own attributes, each of which is a source of its own

    def now(self) -> Mapping[Any, Any]:
        if not self.whole:
            return {key: Slot(self.container, key).get() for key in self.before}
        return _entries(self.container)

    def changes(self) -> Iterator[Change]:
        now, before = self.now(), self.before
        if (
            len(now) == len(before)
            and all(map(operator.is_, now.values(), before.values()))
            and now.keys() == before.keys()
        ):
            return
        for key in {**before, **now}:
            if not same(old := before.get(key, MISSING), new := now.get(key, MISSING)):
                sources = self.sources if self.module is None else {Source(self.module, key)}
                yield Change(frozenset(sources), Slot(self.container, key), old, new)

    def restore(self) -> None:
        if not self.whole:
            for change in list(self.changes()):
                change.slot.set(change.before)
        elif next(self.changes(), None):
            self.container.clear()
            if isinstance(self.container, dict | set):
                self.container.update(self.before)
            else:
                self.container.extend(self.before.values())


def _entries(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, dict):
        return container
    return dict.fromkeys(container, True) if isinstance(container, set) else dict(enumerate(container))


class Snapshot:
    """What some modules' attributes, and the globals and closures of the user's code among them, held at one time."""

    def __init__(self, modules: Mapping[str, nn.Module], skip: Collection[Source], loss_fn: Any = None) -> None:
        self._watches: dict[int, _Watch] = {}
        #: Every place that holds a parameter. Modules sometimes keep second references in lists.
        self.parameter_slots: list[Slot] = []
        #: Sources that lead to state which cannot be put back, such as an iterator or a random generator.
        self.irreversible: set[Source] = set()
        #: The modules that each source leads to.
        self.reaches: dict[Source, list[nn.Module]] = collections.defaultdict(list)
        for path, module in modules.items():
            self._watch(vars(module), vars(module)).module = path
            for name, value in vars(module).items():
                if name not in _BOOKKEEPING and Source(path, name) not in skip:
                    self._visit(value, Source(path, name), set(), 0)
            self._visit(type(module), Source(path, "<globals>"), set(), 0)
        self._visit(loss_fn, Source("", "<loss_fn>"), set(), 0)
        self._filled = [watch for watch in self._watches.values() if watch.before]
        self._empty = [watch.container for watch in self._watches.values() if watch.whole and not watch.before]

    def changes(self) -> Iterator[Change]:
        for watch in self._watches.values() if any(self._empty) else self._filled:
            yield from watch.changes()

    def restore(self) -> None:
        for watch in self._watches.values():
            watch.restore()

    def sharing(self, source: Source) -> set[Source]:
        """The sources that lead to a list, dict or set which this one leads to."""
        shared = (w.sources for w in self._watches.values() if w.whole and source in w.sources)
        return {source}.union(*shared)

    def _watch(self, identity: Any, container: Any, keys: Collection[Any] | None = None) -> _Watch:
        if id(identity) not in self._watches:
            before = dict(_entries(container)) if keys is None else {}
            self._watches[id(identity)] = _Watch(container, before, keys is None)
            self.parameter_slots += (Slot(container, k) for k, v in before.items() if isinstance(v, nn.Parameter))
        watch = self._watches[id(identity)]
        for key in keys or ():
            watch.before[key] = Slot(container, key).get()
        return watch

    def _visit(self, value: Any, source: Source, seen: set[int], depth: int) -> None:
        if isinstance(value, (*SCALARS, Tensor, types.ModuleType)) or id(value) in seen or depth > MAX_DEPTH:
            return
        seen.add(id(value))
        children: list[Any] = []

        def watch(identity: Any, container: Any, keys: Collection[Any] | None = None) -> None:
            found = self._watch(identity, container, keys)
            found.sources.add(source)
            children.extend(found.before.values() if keys is None else (found.before[key] for key in keys))

        package = type(value).__module__.partition(".")[0]
        if isinstance(value, nn.Module):
            self.reaches[source].append(value)
            if source.attribute != CHILDREN and id(vars(value)) not in self._watches:
                watch(vars(value), vars(value), ["training"])
        elif isinstance(value, dict | list | set | collections.deque):
            if len(value) <= MAX_ITEMS:
                watch(value, value)
        elif isinstance(value, tuple):
            children += value
        elif isinstance(value, functools.partial):
            children += (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            children += (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod | property):
            children.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, types.FunctionType):
            children.append(getattr(value, "__wrapped__", None))
            if not is_library(value.__code__.co_filename):
                names, scope = _names(value.__code__), value.__globals__
                watch(scope, scope, [name for name in _global_names(value.__code__) if name in scope])
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                    watch(cell, _Cell(cell), [name])
                for module in [child for child in children if _is_users_module(child)]:
                    watch(vars(module), vars(module), [name for name in names if name in vars(module)])
        elif isinstance(value, type):
            for cls in value.__mro__:
                if _is_users_module(sys.modules.get(cls.__module__)):
                    names = [name for name in vars(cls) if name == "__call__" or not name.startswith("__")]
                    watch(cls, _ClassAttributes(cls), names)
        elif package == "numpy" and hasattr(value, "tobytes"):
            if value.ndim and value.size <= MAX_ITEMS:
                watch(value, _Contents(value), ["contents"])
        elif isinstance(value, Iterator | random.Random | torch.Generator) or package == "numpy":
            if not hasattr(value, "write") and not callable(value) and not hasattr(value, "itemsize"):
                self.irreversible.add(source)
        elif hasattr(value, "__dict__") and (
            package not in sys.stdlib_module_names or isinstance(value, _PLAIN_OBJECTS)
        ):
            watch(vars(value), vars(value))
            children.append(type(value))
        for child in children:
            self._visit(child, source, seen, depth + 1)


def is_library(filename: str) -> bool:
    return filename.startswith((*_LIBRARIES, "<frozen", __file__.removesuffix("capture/snapshot.py")))


def _is_users_module(module: Any) -> bool:
    if not isinstance(module, types.ModuleType):
        return False
    return module.__name__ == "__main__" or not is_library(vars(module).get("__file__") or _LIBRARIES[0])


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> list[str]:
    nested = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names(constant))
    return [*code.co_names, *nested]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    """Without the names of attributes: `output.loss` does not read the script's `loss`."""
    nested = (name for constant in code.co_consts if inspect.iscode(constant) for name in _global_names(constant))
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return [*own, *nested]
