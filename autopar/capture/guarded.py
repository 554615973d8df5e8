"""A capture, and the guards that say for which calls it holds."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from ..ir.aten import Trace, aten, is_fused, is_random, origin_of
from ..ir.values import Key, Role, Sizes
from ..torch_compat.modules import has_global_hooks
from .aliases import written_alias
from .call import Call, Mode, TensorKind
from .guards.equivalence import HookTables, equivalent, holds_only_handles
from .guards.places import Change
from .guards.snapshot import Snapshot
from .integers import integers, symbol_sign, with_integers
from .state import MISSING, Slot, StateSource
from .structure import Constant, Structure, first_positions, is_sealed, same
from .tracing.fakes import ShapeGuard
from .tracing.kinship import Kinship
from .tracing.subject import Settings, Subject, within
from .untraceable import Untraceable


@dataclass(eq=False)
class Capture:
    """A trace, what it takes to feed it, and the guards that say for which calls it holds."""

    settings: Settings
    trace: Trace
    output: Structure | None  # None if the root is opaque
    differentiable: list[bool]  # for each output
    withheld_with_gradient: frozenset[int]  # the outputs that would be differentiable, if they were returned
    freezes: frozenset[str]  # the weights whose `requires_grad` the traced code clears
    constants: dict[str, Tensor]
    state: dict[str, Slot]  # where the buffers that the graph reads are held
    opaque: dict[str, Untraceable]
    symbolic: bool
    lifted: tuple[int, ...]  # the positions of the integer arguments that are symbols
    scalars: frozenset[sympy.Symbol]  # those of their symbols on which no shape depends
    transcript: list[Any]  # empty, unless some integer arguments change

    keywords: list[str]
    training: bool
    structure: Structure
    kinds: tuple[TensorKind, ...]
    mode: Mode
    trainable: tuple[bool, ...]
    shapes: ShapeGuard
    snapshot: Snapshot
    hooks: HookTables
    read_outside: set[StateSource]
    state_types: dict[str, tuple[TensorKind, torch.Size]]
    repeats: tuple[int, ...] | None  # where each tensor argument first occurs, if the trace knows
    tensor_slots: set[tuple[int, str]]  # of all buffers and tensor attributes, by the id of their container
    twins: list[tuple[Slot, Slot]]  # two names of one buffer
    written: frozenset[Key]  # the buffers and constants that the graph writes
    constant_types: dict[str, tuple[TensorKind, torch.Size]]
    input_attributes: list[dict[str, Any]]  # those that the code names
    #: What the code of custom backward functions and of tensors' hooks names.
    names_in_backward: frozenset[str]
    global_hooks: bool = field(default_factory=has_global_hooks)
    #: What the first call sets once and for all. The guards hold once that is done.
    effects: list[tuple[Slot, Any]] = field(default_factory=list)
    kinship: Kinship = field(default_factory=Kinship)

    @functools.cached_property
    def draws(self) -> bool:
        """Whether the traced code draws random numbers."""
        return any(map(is_random, self.trace.graph.nodes))

    @functools.cached_property
    def fuses(self) -> bool:
        """Whether the script has given some of the traced code to `torch.compile`."""
        return any(map(is_fused, self.trace.graph.nodes))

    def mismatch(self, call: Call) -> str | None:
        """Describe the first guard that this call fails, shapes aside. None if all hold."""
        if call.mode != self.mode:
            return f"the mode is {call.mode}, not {self.mode}"
        if call.trainable != self.trainable:
            return "requires_grad changed on a parameter"
        if (kinds := call.kinds) != self.kinds:
            return f"the tensor arguments are {list(kinds)}, not {list(self.kinds)}"
        if self.output is None:
            return None
        if not self.takes(call):
            return "the arguments that are not tensors changed"
        if self.repeats is not None and first_positions(call.tensors) != self.repeats:
            return "other arguments are the same tensor"
        if has_global_hooks() != self.global_hooks:
            return "a global module hook was registered"
        for name, slot in self.state.items():
            if not isinstance(tensor := slot.get(), Tensor) or type_of(tensor) != self.state_types[name]:
                return f"{name} changed its shape or type"
        if any(first.get() is not second.get() for first, second in self.twins):
            return "two buffers are no longer one tensor"
        if any(type_of(tensor) != self.constant_types[name] for name, tensor in self.constants.items()):
            return "a tensor from outside the model changed its shape or type"
        for tensor, before in zip(call.tensors, self.input_attributes):
            if (vars(tensor) or before) and not _same_entries(named_attributes(tensor, self.snapshot), before):
                return "an attribute of a tensor argument changed"
        if self.written and (
            pair := written_alias(tensor_operands(call.tensors, self.state, self.constants), self.written)
        ):
            return f"{pair[0]} now shares memory with {pair[1]}"
        for change in self.changes():
            return f"{min(change.sources)} changed from {_brief(change.before)} to {_brief(change.after)}"
        return None

    def takes(self, call: Call) -> bool:
        """Whether a call has the traced arguments, but for its tensors and for what symbols can stand for."""
        if not self.lifted:
            return call.structure == self.structure
        ours, theirs = integers(self.structure), integers(call.structure)
        if len(ours) != len(theirs) or any(symbol_sign(ours[p]) != symbol_sign(theirs[p]) for p in self.lifted):
            return False
        return with_integers(call.structure, {p: Constant(ours[p]) for p in self.lifted}) == self.structure

    def changes(self) -> list[Change]:
        """The changes in Python state that traced code may have read."""
        found: list[Change] = []
        for identity, changes in itertools.groupby(self.snapshot.changes(), lambda change: id(change.slot.container)):
            if not self.hooks.does_the_same(identity):
                found += filter(self._matters, changes)
        return found

    def changes_in_backward(self) -> list[Change]:
        """Those of the changes that traced code may have read in backward."""
        names = self.names_in_backward and {"contents", *self.names_in_backward}
        return [c for c in (self.changes() if names else ()) if not isinstance(c.slot.key, str) or c.slot.key in names]

    def has_the_forward_of(self, other: Capture) -> bool:
        """Whether both run the same ops in forward, on the same tensors from outside the model."""
        return self._forward() == other._forward()

    def _forward(self) -> list[Any]:
        found: list[Any] = []
        for node in self.trace.graph.nodes:
            if node.op == "call_function" and not origin_of(node).backward:
                found.append(str(node.format_node()).partition(" = ")[2])
                values = (source.meta["value"] for source in node.all_input_nodes if source.op == "placeholder")
                for tensor in (self.constants[value.name] for value in values if value.role is Role.CONSTANT):
                    found.append(tensor.tolist() if node.target is aten.lift_fresh_copy.default else id(tensor))
        return found

    def _matters(self, change: Change) -> bool:
        if change.before is MISSING and any(source in Subject.added for source in change.sources):
            return False
        if isinstance(change.before, Tensor) and isinstance(change.after, Tensor):
            if isinstance(change.before, nn.Parameter):
                return True
            alike = (change.before.shape, change.before.dtype) == (change.after.shape, change.after.dtype)
            if alike and (id(change.slot.container), change.slot.key) in self.tensor_slots:
                return False  # the graph reads it from its slot at each call
        if any(source.attribute == change.slot.key for source in change.sources):  # a module's own attribute
            handles = holds_only_handles(change.before) and holds_only_handles(change.after)
            if handles and change.slot.key not in self.snapshot.names:
                return False
            if not same(change.before, change.after) and equivalent(change.before, change.after):
                return False
        return any(
            source in self.read_outside or not any(within(source.path, top) for top in self.opaque)
            for source in change.sources - Subject.skip
        )

    def sizes(self, call: Call) -> Sizes | None:
        if self.output is None:
            return {}
        return None if self.lifted and not self.takes(call) else self.shapes.sizes(call.shapes_with(self.lifted))

    def operands(self, call: Call, sizes: Sizes) -> dict[Key, Any]:
        """All that the graph takes, the weights aside."""
        inputs = call.tensors
        if self.output is not None:
            inputs = [tensor.contiguous(memory_format=kind.layout) for tensor, kind in zip(inputs, self.kinds)]
        numbers = {Key(Role.SIZE, symbol.name): size for symbol, size in sizes.items()}
        return numbers | tensor_operands(inputs, self.state, self.constants)


def tensor_operands(inputs: list[Tensor], state: dict[str, Slot], constants: dict[str, Tensor]) -> dict[Key, Any]:
    """The tensors that a graph takes, the weights aside."""
    return {
        **{Key(Role.INPUT, str(index)): tensor for index, tensor in enumerate(inputs)},
        **{Key(Role.STATE, name): slot.get() for name, slot in state.items()},
        **{Key(Role.CONSTANT, name): tensor for name, tensor in constants.items()},
    }


def named_attributes(tensor: Tensor, snapshot: Snapshot) -> dict[str, Any]:
    """The attributes that a script has put on a tensor, as far as the model's code names them."""
    return {name: value for name, value in vars(tensor).items() if name in snapshot.names}


def _same_entries(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(same(value, second[name]) for name, value in first.items())


def type_of(tensor: Tensor) -> tuple[TensorKind, torch.Size]:
    return TensorKind.of(tensor), tensor.shape


def stale_backward(change: Change) -> str:
    """The message for state that changed too late for a backward that reads it."""
    return (
        f"The script changed {change.slot.key} (reached through {min(change.sources)}) between forward and backward, "
        f"and a custom backward or a tensor's hook reads it. Change it before forward, or after backward."
    )


def _brief(value: Any) -> str:
    return repr(value) if not is_sealed(value) and not isinstance(value, nn.Module) else f"a {type(value).__name__}"
