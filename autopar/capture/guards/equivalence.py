"""Recognises state that a library has made afresh, and that does what the old state did.

Each switch of gradient checkpointing, for one, leaves new partials, new hooks under new keys, and new handles.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from ...torch_compat.modules import forward_hooks_of
from ..state import MISSING
from ..structure import SCALARS, same
from .authors import Author, author_of

#: How far closures are followed. One may hold its own function.
_DEPTH = 4


def equivalent(first: Any, second: Any, depth: int = _DEPTH) -> bool:
    """Whether two values are the same, or are a familiar library's callables that are made of equivalent parts.

    The script's own callables count by identity, since its code may tell them apart by that.
    """
    if same(first, second):
        return True
    ours, theirs = _parts(first), _parts(second)
    if not (depth and ours and list(ours) == list(theirs)):
        return False
    return all(equivalent(part, theirs[name], depth - 1) for name, part in ours.items())


def is_self_contained(function: Any, depth: int = _DEPTH) -> bool:
    """Whether this is a familiar library's function that holds only scalars and other such functions."""
    if not (depth and _is_familiar(function)):
        return False
    return all(isinstance(part, SCALARS) or is_self_contained(part, depth - 1) for part in _held(function).values())


def _is_familiar(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and author_of(value.__globals__.get("__name__")) is Author.FAMILIAR


def _parts(value: Any) -> dict[Any, Any]:
    """All that decides what a callable does. Nothing, if it counts by identity."""
    if type(value) is functools.partial and (value.func is checkpoint or _is_familiar(value.func)):
        keywords = {("keyword", name): given for name, given in value.keywords.items()}
        return {"func": value.func, **dict(enumerate(value.args)), **keywords, **vars(value)}
    return {"__code__": value.__code__, "__globals__": value.__globals__, **_held(value)} if _is_familiar(value) else {}


def _held(function: types.FunctionType) -> dict[Any, Any]:
    """A function's defaults, attributes and closure."""
    held: dict[Any, Any] = dict(enumerate(function.__defaults__ or ())) | vars(function)
    held |= {("keyword", name): default for name, default in (function.__kwdefaults__ or {}).items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        held["cell", name] = MISSING if cell == types.CellType() else cell.cell_contents
    return held


def holds_only_handles(value: Any) -> bool:
    """Whether an attribute is absent, or holds nothing but the means to remove hooks."""
    items = value if type(value) is list else [value]
    return value is MISSING or all(type(item) is RemovableHandle for item in items)


def _require_grad(module: nn.Module, args: Any, output: Tensor) -> None:
    output.requires_grad_(True)


def only_requires_grad(hook: Any) -> bool:
    """Whether all that a hook does is `output.requires_grad_(True)`. That has no side effect, and once is enough."""
    return isinstance(hook, types.FunctionType) and _only_requires_grad(hook.__code__)


@functools.lru_cache(maxsize=256)
def _only_requires_grad(code: types.CodeType) -> bool:
    known = _require_grad.__code__
    same_steps = (code.co_code, code.co_names, code.co_argcount) == (known.co_code, known.co_names, known.co_argcount)
    return same_steps and same(code.co_consts, known.co_consts)


class HookTables:
    """What the modules' tables of forward hooks did at one time, whatever their keys."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._before = {
            id(table): (table, options, _effective(table, options))
            for module in modules.values()
            for table, options in forward_hooks_of(module)
        }

    def does_the_same(self, identity: int) -> bool:
        """Whether this is the `id` of one of the tables, and its hooks do what they did."""
        if identity not in self._before:
            return False
        table, options, before = self._before[identity]
        now = _effective(table, options)
        return len(now) == len(before) and all(map(_do_the_same, before, now))


_Entry = tuple[Any, list[bool]]  # a hook, and the options with which it was registered


def _effective(table: Mapping[int, Any], options: list[Mapping[int, Any]]) -> list[_Entry]:
    """A table's entries, less those that merely require a gradient again. Libraries pile such hooks up."""
    entries: list[_Entry] = []
    for key, hook in table.items():
        entry = _require_grad if only_requires_grad(hook) else hook, [key in option for option in options]
        if not (entries and entry[0] is entries[-1][0] is _require_grad and entry[1] == entries[-1][1]):
            entries.append(entry)
    return entries


def _do_the_same(first: _Entry, second: _Entry) -> bool:
    return first[1] == second[1] and equivalent(first[0], second[0])
