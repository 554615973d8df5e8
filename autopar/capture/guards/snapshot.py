"""Finds the Python state that a model's code can reach, notices that it changed, and puts it back.

Near the model, everything is followed. Further out, and into Python modules and large containers, the search follows
only the attributes that some code names: the user's code that it comes across, and all code that a trace runs.
"""

from __future__ import annotations

import argparse
import array
import builtins
import collections
import contextvars
import ctypes
import functools
import gc
import importlib.util
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...torch_compat.dynamo import SETTINGS
from ...torch_compat.modules import BUFFERS, CHILDREN, HOOKS, PARAMETERS
from ...torch_compat.tracing import is_fake
from ..state import Slot, StateSource, has_other_threads
from ..structure import SCALARS, flatten, has_symbols
from .authors import SHADOWED, Author, author_of, is_builtin, names_in
from .places import GLOBALS, LIBRARY, Attributes, Cell, Change, Contents, ContextValue, Record, Watch, entries

#: What counts as near, in references from a module's attribute, and as small, in items.
NEAR, SMALL = 6, 10_000
#: A module that reads a larger container than this runs eagerly: comparing it would take longer than it saves.
MAX_ITEMS = 1_000_000

_TABLES = (PARAMETERS, BUFFERS, CHILDREN)
_BOOKKEEPING = frozenset((*vars(nn.Module()), SETTINGS)) - {"training", *_TABLES, *HOOKS}
#: The attributes in which Lightning gives a module its trainer, and with it the whole run. They count as far.
_TRAINERS = ("_trainer", "_fabric", "_fabric_optimizers")
#: Of Python's own classes, those that hold the script's values. The rest are loggers, locks, files and the like.
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, threading.local, threading.Event)
_HOLDING_MODULES = ("collections", "configparser", "multiprocessing.sharedctypes", "optparse")
_BUFFERS: Any = (bytearray, array.array, ctypes.Array, ctypes.c_int.__base__)
_FROZEN_DICT: Any = getattr(builtins, "frozendict", ())  # since Python 3.15
#: With these, code can write an attribute that it does not name.
_ANY_ATTRIBUTE = frozenset({"setattr", "delattr", "__setattr__", "__dict__", "vars"})
_CACHED_FUNCTION = type(functools.cache(len))


class _Way(NamedTuple):
    """How the search came to a value."""

    source: StateSource
    name: str  # the last attribute on the way
    depth: int = 0

    def on(self, name: Any = None) -> _Way:
        return _Way(self.source, name if isinstance(name, str) else self.name, self.depth + 1)


class _Namespace(NamedTuple):
    """A place whose entries matter only if code names them."""

    identity: Any
    container: Any
    way: _Way


class Snapshot:
    """What some modules' attributes, and the state of the code that they run, held at one time.

    `others` are further things that their code is given, by a name for each.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], skip: Collection[StateSource], others: Mapping[str, Any] = {}
    ) -> None:
        #: Every place that holds a parameter. Modules sometimes keep second references in lists.
        self.parameter_slots: list[Slot] = []
        #: Sources that lead to state which can be neither compared nor put back, and what that is.
        self.unguardable: dict[StateSource, str] = {}
        #: The modules that each source leads to.
        self.reaches: dict[StateSource, list[nn.Module]] = collections.defaultdict(list)
        #: The functions with a cache that the code can reach, and how full each was.
        self.caches: dict[Any, int] = {}
        #: The real tensors that the code can reach.
        self.tensors: list[Tensor] = []
        self.reaches_host_generators = self.saw_an_import = False
        #: The attributes that some code names.
        self.names = {*_TABLES, *HOOKS, *others}

        self._run_names: set[str] = set()  # what the code that has run names
        self._records: dict[int, Record] = {}
        self._watch: Watch | None = None
        self._seen: dict[tuple[StateSource, int], int] = {}
        self._todo: collections.deque[tuple[Any, _Way]] = collections.deque()
        self._optional: set[str] = set()
        self._waiting: dict[str, list[tuple[Any, _Way]]] = collections.defaultdict(list)
        self.namespaces: list[_Namespace] = []

        for path, module in modules.items():
            self._record(vars(module), vars(module)).module = path
        for path, module in modules.items():
            for name, value in vars(module).items():
                if name not in _BOOKKEEPING and StateSource(path, name) not in skip:
                    self._todo.append((value, _Way(StateSource(path, name), name, (NEAR + 1) * (name in _TRAINERS))))
            self._todo.append((type(module), _Way(StateSource(path, GLOBALS), "")))
        self._todo += ((value, _Way(StateSource("", name), name)) for name, value in others.items())
        self._search()

    def add_code(self, code: types.CodeType, scope: dict[str, Any], path: str) -> None:
        """Extend the snapshot by the state that a function names. The module at `path` runs that function."""
        self._run_names |= names_in(code).attributes
        is_installed = author_of(scope.get("__name__")) is Author.INSTALLED
        self._code(code, scope, _Way(StateSource(path, LIBRARY if is_installed else GLOBALS), ""))
        self._search()

    def add_name(self, name: str) -> None:
        """Extend the snapshot by an attribute whose name the code has computed."""
        self._name(name)
        self._make_optional(name)
        self._search()

    def add_values(self, tensor: Tensor, path: str) -> None:
        """Extend the snapshot by the values of a tensor on the host."""
        self._record(tensor, Contents(tensor), ["contents"]).sources.add(StateSource(path, "<a tensor's values>"))

    def add_variable(self, name: str, path: str) -> None:
        """Extend the snapshot by an environment variable."""
        self._record(os.environ, os.environ, [name]).sources.add(StateSource(path, "<environment>"))

    def changes(self) -> Iterator[Change]:
        if self._watch is None:
            self._watch = Watch(self._records.values())
        for record in self._watch.suspects():
            yield from record.changes()

    def own_changes(self) -> list[Change]:
        """The changes that the code which has run can have made, as opposed to another thread."""
        return [change for change in self.changes() if not self._is_another_threads(change)]

    def restore(self) -> None:
        for record in self._records.values():
            record.restore(lambda change: self.stays(change) or self._is_another_threads(change))

    def _is_another_threads(self, change: Change) -> bool:
        record = self._records.get(id(change.slot.container))
        unnamed = change.slot.key not in self._run_names and not self._run_names & _ANY_ATTRIBUTE
        return record is not None and record.of_script and unnamed and has_other_threads()

    def stays(self, change: Change) -> bool:
        """Whether a change cannot be undone: a library that sets itself up, or an import, will not do so again.

        A count and a history are undone all the same, and so is anything that holds a fake tensor or a symbol.
        """
        attributes = {source.attribute for source in change.sources}
        is_history = isinstance(change.slot.container, list | collections.deque) and not self.saw_an_import
        sets_up = (LIBRARY in attributes and not is_history) or (self.saw_an_import and GLOBALS in attributes)
        if not sets_up or type(change.after) in (int, float):
            return False
        tensors, structure = flatten(change.after)
        return not any(map(is_fake, tensors)) and not has_symbols(structure)

    def sharing(self, source: StateSource) -> set[StateSource]:
        """The sources that lead to a list, dict or set which this one leads to."""
        shared = (record.sources for record in self._records.values() if record.whole and source in record.sources)
        return {source}.union(*shared)

    def _record(self, identity: Any, container: Any, keys: Iterable[Any] | None = None) -> Record:
        self._watch = None
        record = self._records.get(id(identity))
        if record is None or (keys is None and not record.whole):
            before = dict(entries(container)) if keys is None else {}
            if record:
                record.before, record.whole = before | record.before, True
            else:
                record = self._records[id(identity)] = Record(container, before, keys is None)
            self.parameter_slots += (Slot(container, k) for k, v in before.items() if isinstance(v, nn.Parameter))
        for key in keys if keys and not record.whole else ():
            if key not in record.before:
                record.before[key] = Slot(container, key).get()
        return record

    def _follow(self, identity: Any, container: Any, way: _Way, keys: Collection[Any] | None = None) -> None:
        """Record a namespace, or these keys of it, and go on to their values."""
        record = self._record(identity, container, keys)
        record.sources.add(way.source)
        for key in record.before if keys is None else keys:
            self._todo.append((record.before.get(key), way.on(key)))

    def _follow_named(self, identity: Any, container: Any, way: _Way, keys: Iterable[str]) -> None:
        """Follow each key once some code names it."""
        namespace = _Namespace(identity, container, way._replace(depth=max(way.depth, NEAR)))
        self.namespaces.append(namespace)
        for key in (*keys, *self._optional):
            self._todo.append((namespace, namespace.way.on(key)))

    def _search(self) -> None:
        while self._todo:
            value, way = self._todo.popleft()
            if isinstance(value, SCALARS):
                continue
            if way.name not in self.names and (way.depth > NEAR or _size(value) > SMALL):
                self._waiting[way.name].append((value, way))
            elif type(value) is _Namespace:
                self._follow(value.identity, value.container, value.way, [way.name])
            elif (depth := min(way.depth, NEAR)) < self._seen.get((way.source, id(value)), NEAR + 1):
                self._seen[way.source, id(value)] = depth
                self._visit(value, way)

    def _visit(self, value: Any, way: _Way) -> None:
        if _size(value) > MAX_ITEMS:
            self.unguardable[way.source] = f"a container of more than {MAX_ITEMS:,} items"
        elif isinstance(value, Tensor):
            if not is_fake(value):
                self.tensors.append(value)
                self._follow_named(vars(value), vars(value), way, vars(value))
        elif isinstance(value, nn.Module):
            self._module(value, way)
        elif isinstance(value, types.ModuleType):
            self._python_module(value, way)
        elif isinstance(value, type):
            self._class(value, way)
        elif isinstance(value, types.FunctionType):
            self._function(value, way)
        elif not self._container(value, way) or hasattr(value, "__dict__"):
            self._object(value, way)

    def _module(self, module: nn.Module, way: _Way) -> None:
        self.reaches[way.source].append(module)
        known = self._records.get(id(vars(module)))
        if known is None or known.module is None:  # no part of the model, such as a loss
            self._record(vars(module), vars(module)).sources.add(way.source)
            self._todo += ((value, way.on(name)) for name, value in vars(module).items() if name not in _BOOKKEEPING)
            self._todo.append((type(module), way))

    def _python_module(self, module: types.ModuleType, way: _Way) -> None:
        scope = vars(module)
        name = scope.get("__name__")
        self.reaches_host_generators |= name in ("random", "numpy.random")
        if author_of(name) in (Author.USER, Author.INSTALLED):
            self._follow_named(scope, scope, way, [name for name in scope if name not in SHADOWED])

    def _class(self, cls: type, way: _Way) -> None:
        for base in cls.__mro__:
            author = author_of(base.__module__)
            if author is Author.USER:
                self._follow(base, Attributes(base), way, _ordinary_names(base))
                self._follow_named(base, Attributes(base), way, ())
            elif author is Author.INSTALLED:
                self._follow_named(base, Attributes(base), way, _ordinary_names(base))
            elif "forward" in vars(base):
                self._follow(base, Attributes(base), way, ["forward"])

    def _function(self, function: types.FunctionType, way: _Way) -> None:
        author, code = author_of(function.__globals__.get("__name__")), function.__code__
        cells = [(name, Cell(cell)) for name, cell in zip(code.co_freevars, function.__closure__ or ())]
        if author in (Author.FRAMEWORK, Author.FAMILIAR):  # it may be a decorator around the user's function
            inside = [vars(function).get("__wrapped__"), *(Slot(cell, name).get() for name, cell in cells)]
            self._todo += ((value, way) for value in inside if isinstance(value, types.FunctionType))
            return
        for name, cell in cells:
            self._follow(cell.cell, cell, way, [name])
        self._todo += ((value, way.on()) for value in (function.__defaults__, function.__kwdefaults__))
        if function.__defaults__ or function.__kwdefaults__:
            self._record(function, Attributes(function), ["__defaults__", "__kwdefaults__"]).sources.add(way.source)
        self._todo.append((vars(function).get("__wrapped__"), way))
        self._follow_named(vars(function), vars(function), way, vars(function))
        if author is Author.USER:
            self._code(code, function.__globals__, way)

    def _code(self, code: types.CodeType, scope: dict[str, Any], way: _Way) -> None:
        names, author = names_in(code), author_of(scope.get("__name__"))
        for name in names.attributes - self.names:
            self._name(name)
        used = [name for name in names.globals if (name in scope or not is_builtin(name)) and name not in SHADOWED]
        if author is Author.FAMILIAR:
            self._record(scope, scope, used).sources.add(way.source)
            return
        self._follow(scope, scope, way if author is Author.USER else way._replace(depth=NEAR), used)
        for name in names.optional if author is Author.USER else ():
            self._make_optional(name)
        for name in names.imports:
            for module in _imported(name, scope):
                self._todo.append((module, way))

    def _name(self, name: str) -> None:
        self.names.add(name)
        self._todo += self._waiting.pop(name, ())

    def _make_optional(self, name: str) -> None:
        """Guard an attribute even where it does not exist yet."""
        if name not in self._optional:
            self._optional.add(name)
            self._todo += ((namespace, namespace.way.on(name)) for namespace in self.namespaces)

    def _container(self, value: Any, way: _Way) -> bool:
        """Go on to what a value of one of Python's own types holds. False if it is none of them."""
        held: Iterable[Any] = ()
        if isinstance(value, dict | list | set | collections.deque):
            record = self._record(value, value)
            record.sources.add(way.source)
            held = record.before if isinstance(value, set) else record.before.values()
        elif isinstance(value, tuple | frozenset):
            held = value
        elif isinstance(value, _FROZEN_DICT):
            held = value.values()
        elif isinstance(value, functools.partial):
            held = (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            held = (value.__func__, value.__self__)
        elif isinstance(value, types.BuiltinMethodType):
            self.reaches_host_generators |= isinstance(value.__self__, random.Random)
            held = (value.__self__,) if isinstance(value.__self__, dict | list | set) else ()
        elif isinstance(value, staticmethod | classmethod | property):
            held = (value.fget if isinstance(value, property) else value.__func__,)
        elif isinstance(value, _CACHED_FUNCTION):
            self.caches.setdefault(value, value.cache_info().misses)
            held = (value.__wrapped__,)
        elif isinstance(value, weakref.ref):
            held = (value(),)
        elif isinstance(value, types.MappingProxyType):
            held = gc.get_referents(value)
        elif isinstance(value, contextvars.ContextVar):
            self._follow(value, ContextValue(value), way, [way.name])
        elif isinstance(value, _BUFFERS):
            self._record(value, Contents(value), ["contents"]).sources.add(way.source)
        else:
            return False
        self._todo += ((item, way.on()) for item in held if not isinstance(item, SCALARS))
        return True

    def _object(self, value: Any, way: _Way) -> None:
        cls = type(value)
        package = str(cls.__module__).partition(".")[0]
        if package == "numpy" and hasattr(value, "tobytes"):
            if value.ndim:
                self._record(value, Contents(value), ["contents"]).sources.add(way.source)
        elif isinstance(value, Iterator | random.Random | torch.Generator) or package == "numpy":
            if not hasattr(value, "write") and not callable(value) and not hasattr(value, "itemsize"):
                self.unguardable[way.source] = "an iterator or a random generator"
        elif package not in ("autopar", "triton") and (  # a Triton kernel holds its cache, which each launch may fill
            package not in sys.stdlib_module_names
            or author_of(package) is not Author.FRAMEWORK
            or isinstance(value, _HOLDERS)
            or cls.__module__ in _HOLDING_MODULES
        ):
            if cls.__dictoffset__ or isinstance(value, threading.local):
                self._follow(vars(value), vars(value), way)
                scripts = (base in _HOLDERS or author_of(base.__module__) is Author.USER for base in cls.__mro__[:-1])
                self._records[id(vars(value))].of_script = all(scripts)
            fields = (field for base in cls.__mro__ if "__slots__" in vars(base) for field in vars(base).items())
            if slots := [name for name, field in fields if isinstance(field, types.MemberDescriptorType)]:
                place = Attributes(value)
                self._follow(place if isinstance(value, dict | list) else value, place, way, slots)
            self._todo.append((cls, way.on()))


def _size(value: Any) -> int:
    if isinstance(value, dict | list | set | collections.deque | bytearray | array.array):
        return len(value)
    return int(value.size) if type(value).__name__ == "ndarray" else 0


def _imported(name: str, scope: Mapping[str, Any]) -> list[Any]:
    """The loaded modules that an `import` inside a function may mean: it can be absolute, or relative to any level."""
    package = scope.get("__package__") or ""
    levels = range(1, package.count(".") + 2) if package else ()
    names = [name, *(importlib.util.resolve_name("." * level + name, package) for level in levels)]
    return [sys.modules.get(each) for full in names for each in (full, full.partition(".")[0])]


def _ordinary_names(cls: type) -> list[str]:
    return [name for name in vars(cls) if name == "__call__" or not name.startswith("__")]
