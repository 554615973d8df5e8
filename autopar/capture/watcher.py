"""Follows the model's code while it is traced: which module runs, and what it does that no graph can hold."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.utils import checkpoint

from ..torch_compat.modules import BUFFERS
from .marks import Marks
from .origins import Origins
from .snapshot import Change
from .state import HostRandomness, Source
from .subject import Subject, within
from .untraceable import Untraceable, current_line

_SEEDING = ("seed", "manual_seed", "manual_seed_all", "set_rng_state")


class Watcher:
    def __init__(self, subject: Subject, opaque: set[str], marks: Marks) -> None:
        self.subject, self.marks = subject, marks
        self.paths = {id(module): path for path, module in subject.modules.items()}
        self.hidden = {id(m) for path, m in subject.modules.items() if any(within(path, top) for top in opaque)}
        self.written_at: dict[Source, str] = {}
        self.randomness = HostRandomness()
        self.origins = Origins(fx.Graph(), ())
        self.watching = False  # whether the code that runs now is the model's, and traced

    def blame(self, changes: list[Change]) -> Untraceable:
        sources = {source for change in changes for source in change.sources}
        first = min(sources, key=lambda source: (source not in self.written_at, source))
        line = self.written_at.get(first) or self.subject.first_line(first.path)
        return Untraceable({source.path for source in sources}, f"changes {first.attribute}", line, sources)

    def check_host_randomness(self) -> None:
        if self.randomness.drawn():
            path = self.origins.current.path
            line = self.subject.first_line(path)
            raise Untraceable(self.alike(path), "draws from Python's or NumPy's random generator", line)

    def alike(self, path: str) -> list[str]:
        """The modules of the same class: finding them one attempt at a time would take quadratic time."""
        cls = type(self.subject.modules[path])
        if not path or cls is nn.Sequential:
            return [path]
        return [
            other for other, m in self.subject.modules.items() if other and type(m) is cls and id(m) not in self.hidden
        ]

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        call_module, set_attribute = nn.Module._call_impl, nn.Module.__setattr__

        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self.watching or id(module) not in self.paths:
                return call_module(module, *args, **kwargs)
            self.check_host_randomness()
            path = self.paths[id(module)]
            if id(module) in self.hidden:
                self.watching = False
                output = self.marks.module(path, functools.partial(call_module, module), args, kwargs, self.origins)
                self.watching = True
                return output
            with self.origins.module(path):
                output = call_module(module, *args, **kwargs)
                self.check_host_randomness()
            return output

        def write(module: nn.Module, name: str, value: Any) -> None:
            if self.watching and id(module) in self.paths:
                self.written_at[Source(self.paths[id(module)], name)] = current_line()
            set_attribute(module, name, value)

        def read(module: nn.Module, name: str) -> Any:
            if self.watching and id(module) in self.hidden:
                self._read_from_outside(module, name)
            return object.__getattribute__(module, name)

        def reseed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.watching:
                raise Untraceable(self.alike(self.origins.current.path), "sets the random generator", current_line())
            return function(*args, **kwargs)

        def no_recomputation(*_: Any, **__: Any) -> Iterator[None]:
            with self.origins.checkpoint():
                yield

        def reentrant(function: Callable[..., Any], _: bool, *args: Any) -> Any:
            with self.origins.checkpoint():
                return function(*args)

        real_generator, real_apply = (
            checkpoint._checkpoint_without_reentrant_generator,
            checkpoint.CheckpointFunction.apply,
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.object(nn.Module, "_call_impl", call))
            stack.enter_context(patch.object(nn.Module, "__setattr__", write))
            for owner, name in itertools.product((torch, torch.random, torch.cuda), _SEEDING):
                if hasattr(owner, name):
                    stack.enter_context(patch.object(owner, name, functools.partial(reseed, getattr(owner, name))))
            if self.hidden:
                stack.enter_context(patch.object(nn.Module, "__getattribute__", read))
            # Traced as it is, a checkpoint would draw new dropout masks. The `recompute` pass does its work.
            stack.enter_context(
                patch.object(
                    checkpoint,
                    "_checkpoint_without_reentrant_generator",
                    lambda *a, **k: (no_recomputation if self.watching else real_generator)(*a, **k),
                )
            )
            stack.enter_context(
                patch.object(
                    checkpoint.CheckpointFunction, "apply", lambda *a: (reentrant if self.watching else real_apply)(*a)
                )
            )
            yield

    def _read_from_outside(self, module: nn.Module, name: str) -> None:
        source, attributes = Source(self.paths[id(module)], name), object.__getattribute__(module, "__dict__")
        changing = source in self.marks.volatile or (
            name in attributes[BUFFERS] and Source(source.path, BUFFERS) in self.marks.volatile
        )
        if changing and name != BUFFERS:
            raise Untraceable([self.origins.current.path], f"reads {source}, which changes", current_line())
        if name in attributes and name != BUFFERS:
            self.marks.read_outside.add(source)
