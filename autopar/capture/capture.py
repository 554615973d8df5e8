"""Traces a call, making modules opaque until the rest of the model traces."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CaptureError
from ..ir.aten import Trace
from ..ir.values import Key, Role, Sizes
from ..torch_compat.modules import HOOKS, has_global_hooks
from .call import Call, Mode, TensorKind
from .fakes import Fakes, ShapeGuard
from .normalise import normalise
from .probe import is_foreign
from .shortcuts import collector_paused, shortcuts
from .snapshot import Change, Snapshot
from .state import Slot, Source, substituted
from .structure import Constant, Structure, first_positions, is_sealed, leaves
from .subject import Settings, Subject, within
from .tracer import Tracer
from .untraceable import Untraceable, first_line

log = logging.getLogger("autopar")


@dataclass(eq=False)
class Capture:
    """A trace, what it takes to feed it, and the guards that say for which calls it holds."""

    trace: Trace
    output: Structure | None  # None if the root is opaque
    differentiable: list[bool]  # for each output
    constants: dict[str, Tensor]
    state: dict[str, Slot]  # where the buffers that the graph reads are held
    opaque: dict[str, Untraceable]
    symbolic: bool

    keywords: list[str]
    training: bool
    structure: Structure
    kinds: tuple[TensorKind, ...]
    mode: Mode
    trainable: tuple[bool, ...]
    shapes: ShapeGuard
    snapshot: Snapshot
    read_outside: set[Source]
    state_types: dict[str, tuple[TensorKind, torch.Size]]
    repeats: tuple[int, ...] | None  # where each tensor argument first occurs, if the trace knows
    tensor_slots: set[tuple[int, str]]  # of all buffers and tensor attributes, by the id of their container
    global_hooks: bool = field(default_factory=has_global_hooks)
    #: What the first call sets once and for all. The guards hold once that is done.
    effects: list[tuple[Slot, Any]] = field(default_factory=list)

    def mismatch(self, call: Call) -> str | None:
        """The first guard that fails, shapes aside."""
        if call.mode != self.mode:
            return f"the mode is {call.mode}, not {self.mode}"
        if call.trainable != self.trainable:
            return "requires_grad changed on a parameter"
        if (kinds := call.kinds) != self.kinds:
            return f"the tensor arguments are {list(kinds)}, not {list(self.kinds)}"
        if self.output is None:
            return None
        if call.structure != self.structure:
            return "the arguments that are not tensors changed"
        if self.repeats is not None and first_positions(call.tensors) != self.repeats:
            return "other arguments are the same tensor"
        if has_global_hooks() != self.global_hooks:
            return "a global module hook was registered"
        for name, slot in self.state.items():
            if not isinstance(tensor := slot.get(), Tensor) or _type(tensor) != self.state_types[name]:
                return f"{name} changed its shape or type"
        for change in self.changes():
            return f"{min(change.sources)} changed from {_brief(change.before)} to {_brief(change.after)}"
        return None

    def changes(self) -> list[Change]:
        """The changes in Python state that traced code may have read."""
        return [change for change in self.snapshot.changes() if self._matters(change)]

    def _matters(self, change: Change) -> bool:
        if isinstance(change.before, Tensor) and isinstance(change.after, Tensor):
            if isinstance(change.before, nn.Parameter):
                return True
            alike = (change.before.shape, change.before.dtype) == (change.after.shape, change.after.dtype)
            if alike and (id(change.slot.container), change.slot.key) in self.tensor_slots:
                return False  # the graph reads it from its slot at each call
        return any(
            source in self.read_outside or not any(within(source.path, top) for top in self.opaque)
            for source in change.sources - Subject.skip
        )

    def sizes(self, call: Call) -> Sizes | None:
        return {} if self.output is None else self.shapes.sizes(call.shapes)

    def operands(self, call: Call, sizes: Sizes) -> dict[Key, Any]:
        """All that the graph takes, the weights aside."""
        inputs = call.tensors
        if self.output is not None:
            inputs = [tensor.contiguous(memory_format=kind.layout) for tensor, kind in zip(inputs, self.kinds)]
        return {
            **{Key(Role.SIZE, symbol.name): size for symbol, size in sizes.items()},
            **{Key(Role.INPUT, str(index)): tensor for index, tensor in enumerate(inputs)},
            **{Key(Role.STATE, name): slot.get() for name, slot in self.state.items()},
            **{Key(Role.CONSTANT, name): tensor for name, tensor in self.constants.items()},
        }


def capture(settings: Settings, call: Call, symbolic: bool = False, volatile: Collection[Source] = ()) -> Capture:
    """Trace a call. `volatile` is state that the script keeps changing, whose modules therefore run eagerly."""
    subject = Subject(settings)
    opaque: dict[str, Untraceable] = {}
    changing: set[Source] = set()
    for reason in _known_reasons(subject, call, volatile):
        opaque |= dict.fromkeys(reason.paths - opaque.keys(), reason)
        changing |= reason.volatile
    while True:
        fakes = Fakes(subject, call, symbolic and "" not in opaque)
        try:
            tracer = Tracer(subject, call, fakes, set(opaque), changing)
            # Opaque modules are tried on real tensors, whose garbage is large.
            with shortcuts(), contextlib.nullcontext() if opaque else collector_paused():
                traced = tracer.trace()
                graph, constants = normalise(traced.module, traced.keys, fakes, subject)
            if traced.initialised:
                # If later calls will run this same graph, it is enough to make the first call's changes for it.
                effects = [(change.slot, change.after) for change in traced.initialised]
                with substituted(effects):
                    later = capture(settings, call, symbolic, volatile)
                if later.effects or str(later.trace.graph) != str(graph):
                    raise tracer.watcher.blame(traced.initialised)
                return replace(later, effects=effects)
            break
        except Untraceable as reason:
            log.debug("%s cannot be traced: it %s", sorted(reason.paths), reason.why, exc_info=True)
            if "" in opaque:
                raise CaptureError(f"The model {reason.why} ({reason.line}).") from reason
            _widen(opaque, changing, reason, subject)

    tops = {path: why for path, why in opaque.items() if not any(path != top and within(path, top) for top in opaque)}
    used = {node.meta["value"].key for node in graph.find_nodes(op="placeholder")}
    state = {name: slot for name, slot in subject.state.items() if Key(Role.STATE, name) in used}
    return Capture(
        trace=Trace(graph, fakes.symbols, traced.opaque, _notes(tops), tracer.fields, fakes.rows),
        output=traced.output,
        differentiable=traced.differentiable,
        constants=constants,
        state=state,
        opaque=tops,
        symbolic=symbolic,
        keywords=list(call.kwargs),
        training=settings.model.training,
        structure=call.structure,
        kinds=call.kinds,
        mode=call.mode,
        trainable=call.trainable,
        shapes=fakes.guard(),
        snapshot=subject.snapshot,
        read_outside=traced.read_outside,
        state_types={name: _type(slot.get()) for name, slot in state.items()},
        repeats=tracer.repeats,
        tensor_slots={(id(slot.container), slot.key) for slot in subject.state.values()},
    )


def _widen(opaque: dict[str, Untraceable], changing: set[Source], reason: Untraceable, subject: Subject) -> None:
    """Make more of the model opaque. A module that already is so was not the culprit: its parent is tried next."""
    reason.__traceback__ = reason.__cause__ = reason.__context__ = None  # they hold the whole attempt
    shared = {other for source in reason.volatile for other in subject.snapshot.sharing(source)} | reason.volatile
    paths = reason.paths | {source.path for source in shared}
    fresh = {path for path in paths if not any(within(path, top) for top in opaque)}
    if not fresh and shared <= changing:
        fresh = {top.rpartition(".")[0] for top in opaque if any(within(path, top) for path in paths)}
    changing |= shared
    opaque |= dict.fromkeys(fresh, reason)


def _known_reasons(subject: Subject, call: Call, volatile: Collection[Source]) -> list[Untraceable]:
    """What needs no tracing to be found."""
    snapshot, root = subject.snapshot, subject.first_line("")
    reasons = [
        Untraceable([path], "is named in Strategy(opaque=...)", subject.first_line(path))
        for path in subject.settings.opaque
    ]
    if subject.settings.restless_arguments:
        reasons.append(Untraceable([""], "takes a Python value that keeps changing (pass it as a tensor)", root))
    if has_global_hooks():
        reasons.append(Untraceable([""], "runs under a global module hook", root))
    if any(isinstance(leaf, Constant) and is_sealed(leaf.value) for leaf in leaves(call.structure)):
        reasons.append(Untraceable([""], "takes an object that cannot be taken apart", root))
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in call.tensors):
        reasons.append(Untraceable([""], "takes a sparse or nested tensor", root))
    for source in snapshot.irreversible:
        reasons.append(Untraceable([""], f"holds an iterator or a random generator in {source}", root))
    for source in volatile:
        line = subject.first_line(source.path)
        reasons.append(Untraceable([source.path], f"has {source.attribute} changed again and again", line, [source]))
    paths = {id(module): path for path, module in subject.modules.items()}
    for path, module in list(subject.modules.items())[1:]:
        for name in HOOKS:
            for hook in vars(module)[name].values():
                if "backward" in name or is_foreign(hook):
                    # Whatever the hook can reach, it may change.
                    sources = snapshot.sharing(Source(path, name))
                    reached = [paths[id(m)] for m in snapshot.reaches[Source(path, name)] if id(m) in paths]
                    owners = {source.path for source in sources} | set(reached)
                    reasons.append(Untraceable(owners, "has a hook", first_line(hook), sources - {Source(path, name)}))
    return reasons


def _notes(opaque: dict[str, Untraceable]) -> list[str]:
    """One sentence for each line at fault."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in sorted(opaque.items()):
        groups.setdefault((reason.why, reason.line), []).append(path or "The whole model")
    return [
        f"{paths[0]}{f' (and {len(paths) - 1} more)' if len(paths) > 1 else ''} runs eagerly: it {why}, at {line}."
        for (why, line), paths in groups.items()
    ]


def _type(tensor: Tensor) -> tuple[TensorKind, torch.Size]:
    return TensorKind.of(tensor), tensor.shape


def _brief(value: Any) -> str:
    return repr(value) if not is_sealed(value) and not isinstance(value, nn.Module) else f"a {type(value).__name__}"
