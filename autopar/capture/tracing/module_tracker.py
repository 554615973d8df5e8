"""Follows the model's modules while they are traced: which one runs, and what it does that no graph can hold."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from ...ir.aten import is_random, last_node, nodes_after, written
from ...torch_compat import interception
from ...torch_compat.modules import BUFFERS
from ...torch_compat.tracing import recorded_graph
from ..guards.places import Change
from ..guards.reads import Reads
from ..state import HostRandomness, StateSource, has_other_threads
from ..untraceable import Untraceable, current_line
from .fakes import deep_copy
from .functional import memory_of
from .marks import Marks
from .origins import Origins
from .recorders import Recorders
from .reentrant import ReentrantCheckpoints
from .subject import Subject, within
from .templates import Templates
from .transcript import Transcript


class ModuleTracker:
    """Intercepts modules during a trace, to label nodes, mark opaque calls and refuse what no graph can hold."""

    def __init__(self, subject: Subject, opaque: set[str], marks: Marks, templates: Templates, compiling: bool) -> None:
        self.subject, self.marks, self.templates = subject, marks, templates
        self.snapshot = snapshot = subject.new_snapshot()
        self.paths = {id(module): path for path, module in subject.modules.items()}
        self.hidden = {id(m) for path, m in subject.modules.items() if any(within(path, top) for top in opaque)}
        self.written_at: dict[StateSource, str] = {}
        self.randomness = HostRandomness()
        self.origins = Origins(fx.Graph(), ())
        self.reads = Reads(snapshot, self, bool(marks.fakes.symbols), compiling, marks.fakes.integer_symbols)
        self.recorders, self.reentrant = Recorders(), ReentrantCheckpoints()
        self.transcript = Transcript(marks.fakes, lambda: self.watching and subject.settings.lifted is not None)
        self.watching = False  # whether the code that runs now is the model's forward, and traced

    @property
    def backward(self) -> bool:
        return self.origins.current.backward

    @property
    def path(self) -> str | None:
        return self.origins.current.path if self.watching or self.backward else None

    def blame(self, changes: list[Change]) -> Untraceable:
        sources = {source for change in changes for source in change.sources}
        first = min(sources, key=lambda source: (source not in self.written_at, source))
        line = self.written_at.get(first) or self.subject.first_line(first.path)
        return Untraceable({source.path for source in sources}, f"changes {first.attribute}", line, sources)

    def drew_on_the_host(self) -> bool:
        """Whether the model drew from Python's or NumPy's generator. Another thread, such as a loader's, may too."""
        if id(self.subject.modules[""]) in self.hidden or not self.randomness.drawn():
            return False
        return self.reads.may_draw or self.snapshot.reaches_host_generators or not has_other_threads()

    def check_host_randomness(self) -> None:
        """Blame the module that has drawn. A layer with a template, whose like drew nothing, is checked as it ends."""
        if not self.templates.is_in_layer and self.drew_on_the_host():
            path = self.origins.current.path
            line = self.subject.first_line(path)
            raise Untraceable(self.alike(path), "draws from Python's or NumPy's random generator", line)

    def alike(self, path: str) -> list[str]:
        return self.subject.alike(path)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """A block in which the model's use of modules, checkpoints and deep copies is intercepted.

        Enter this before the tracer.
        """
        with (
            interception.module_calls(self._call),
            interception.module_writes(self._write),
            interception.module_reads(self._read) if self.hidden else contextlib.nullcontext(),
            interception.deep_copies(deep_copy),
            # Traced as it is, a checkpoint would draw new dropout masks. The `recompute` pass does its work.
            interception.checkpoints(lambda: self.watching, self._checkpoint, self.reentrant.run),
            self.reads.intercepting(),
        ):
            try:
                yield
            finally:
                self.watching, self.origins = False, Origins(fx.Graph(), ())
                if self.drew_on_the_host():
                    self.randomness.restore()

    @contextlib.contextmanager
    def _checkpoint(self, options: interception.CheckpointOptions) -> Iterator[None]:
        """Trace a checkpointed region once, and label its nodes as such.

        Torch would run it again in backward. Where that second run would not be a mere repeat, the caller must run
        eagerly, so this raises `Untraceable`.
        """
        callers, line, graph = self.alike(self.origins.current.path), current_line(), recorded_graph()
        repeated = torch.is_grad_enabled()
        if options.has_contexts and repeated:
            raise Untraceable(callers, "gives a checkpoint contexts of its own", line)
        last = last_node(graph)
        with self.origins.checkpoint():
            yield
        for node in reversed(nodes_after(last)) if repeated else ():
            if is_random(node) and not options.keeps_random_state:
                raise Untraceable(callers, "draws random numbers in a checkpoint that does not preserve them", line)
            if any(memory_of(target).op in ("placeholder", "get_attr") for target in written(node)):
                raise Untraceable(callers, "writes a buffer in a checkpoint, which does so twice", line)

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.backward:
            self.reads.names_in_backward.update(vars(module))  # as torch's own layers read them
        if not self.watching or id(module) not in self.paths:
            return call(module, *args, **kwargs)
        self.check_host_randomness()
        path = self.paths[id(module)]
        if id(module) in self.hidden:
            self.watching = False
            self.recorders.note(path, module, self.alike(self.origins.current.path))
            output = self.marks.module(path, functools.partial(call, module), args, kwargs, self.origins)
            self.watching = True
            self.transcript.add(path, (args, kwargs), output)
            return output
        self.marks.fakes.attribute_conditions(self.origins.current.path)
        with self.origins.module(path):
            run = functools.partial(call, module, *args, **kwargs)
            output = self.templates.run(path, run, (*args, *kwargs.values()), self.origins)
            self.check_host_randomness()
        self.marks.fakes.attribute_conditions(path)
        return output

    def _write(self, write: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
        if self.watching and id(module) in self.paths:
            self.written_at[StateSource(self.paths[id(module)], name)] = current_line()
        write(module, name, value)

    def _read(self, read: Callable[..., Any], module: nn.Module, name: str) -> Any:
        if self.watching and id(module) in self.hidden:
            self._read_from_outside(module, name)
        return read(module, name)

    def _read_from_outside(self, module: nn.Module, name: str) -> None:
        source, attributes = StateSource(self.paths[id(module)], name), object.__getattribute__(module, "__dict__")
        changing = source in self.marks.volatile or (
            name in attributes[BUFFERS] and StateSource(source.path, BUFFERS) in self.marks.volatile
        )
        if changing and name != BUFFERS:
            raise Untraceable([self.origins.current.path], f"reads {source}, which changes", current_line())
        if name in attributes and name != BUFFERS:
            self.marks.read_outside.add(source)
