"""One layer's forward: it makes a template, or is held to one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, fx

from ....ir.aten import Origin, is_number, last_node, nodes_after, written
from ....ir.values import size_of
from ....torch_compat.autograd import next_sequence_number
from ....torch_compat.tensors import pytree
from ....torch_compat.tracing import (
    FOLDED_ELEMENTS,
    fake_like,
    has_known_value,
    recorded_graph,
    track,
    without_function_modes,
)
from ...guards.execution import at_full_speed
from ..functional import memory_of
from ..origins import Origins
from .calls import REQUIRES_GRAD, ambient, check_function, check_nodes, comparable
from .stamps import Copies, Stamp, Unequal, node_of, traced_type


class _Label(NamedTuple):
    """A tensor among a call's results."""

    number: int


class _Call(NamedTuple):
    """One call of torch."""

    key: Hashable
    stamp: Stamp
    leaves: list[Any]
    spec: Any
    nodes: dict[int, fx.Node]  # of the tensors that it makes or writes
    origin: Origin


class Template:
    """The calls that one layer has made. Its tensors are known by labels, which count them as they appear.

    It ran on copies of the tensors from outside, so its autograd graph touches nothing of the model's.
    """

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.tensors: list[Tensor] = []
        self.outside: dict[int, fx.Node] = {}  # the nodes of the tensors that it did not make
        self.own: set[fx.Node] = set()
        self.forgets_values = False  # whether the tracer knew the values of a tensor from outside
        self.end: Origin | None = None  # None until the layer has returned


class LayerForward:
    """One call of a layer. Its code is handed stand-ins, which are traced but have no autograd history."""

    def __init__(self, template: Template, origins: Origins, device_type: str) -> None:
        self.template, self._origins, self._device_type = template, origins, device_type
        self.copies: Copies = {}
        self.outside: dict[int, Tensor] = {}
        #: For each of the template's origins, this layer's.
        self.origins: dict[Origin, Origin] = {}
        self._learns, self._graph = template.end is None, recorded_graph()
        self._tensors: list[weakref.ref[Tensor]] = []  # by label
        self._labels: dict[int, int] = {}  # by id
        self._count = 0  # of calls
        self._note_progress()

    def made(self, tensor: Tensor) -> bool:
        """Whether this is one of the layer's stand-ins."""
        return (label := self._known(tensor)) is not None and label not in self.outside

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Add a call's nodes to the graph, and return its results."""
        key = at_full_speed(self._key, function, args, kwargs)
        if self._learns:
            self.template.calls.append(self._learn(key, function, args, kwargs))
        return at_full_speed(self._follow, key, function)

    def finish(self) -> dict[int, Tensor]:
        """Return the stand-ins that outlive the layer, by label."""
        self._check_progress()
        if self._learns:
            self.template.end = self._origins.current
        if self._count != len(self.template.calls):
            raise Unequal("it makes fewer calls")
        assert self.template.end
        self._match_origin(self.template.end)
        alive = ((label, reference()) for label, reference in enumerate(self._tensors))
        stand_ins = {label: tensor for label, tensor in alive if tensor is not None and label not in self.outside}
        for made in map(self.template.tensors.__getitem__, stand_ins):
            is_small = isinstance(count := size_of(made.numel()), int) and count <= FOLDED_ELEMENTS
            if has_known_value(made) or (self.template.forgets_values and is_small):
                raise Unequal("the model may read the values of a tensor that it returns")
        return stand_ins

    def _key(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Hashable:
        self._check_progress()
        with without_function_modes():
            return function, ambient(self._device_type), comparable((args, kwargs), self._operand)

    def _known(self, tensor: Tensor) -> int | None:
        label = self._labels.get(id(tensor))
        return label if label is not None and self._tensors[label]() is tensor else None

    def _label(self, tensor: Tensor) -> int:
        self._labels[id(tensor)] = len(self._tensors)
        self._tensors.append(weakref.ref(tensor))
        return len(self._tensors) - 1

    def _operand(self, tensor: Tensor) -> Hashable:
        """A tensor's label, and its type if it is new."""
        if (label := self._known(tensor)) is not None:
            return label
        kind, node, label, template = traced_type(tensor), node_of(tensor), self._label(tensor), self.template
        self.outside[label] = tensor
        if self._learns:
            template.outside[label] = node
            template.tensors.append(track(fake_like(tensor), node).requires_grad_(tensor.requires_grad))
        template.forgets_values |= has_known_value(tensor)
        if label not in template.outside or self.copies.setdefault(template.outside[label], node) is not node:
            raise Unequal("it reads other tensors")
        return label, kind

    def _learn(self, key: Hashable, function: Callable[..., Any], args: Any, kwargs: Any) -> _Call:
        check_function(function)
        template, before = self.template, last_node(self._graph)
        given: dict[int, fx.Node] = {}

        def templates(value: Any) -> Any:
            if type(value) is slice:
                return slice(*map(templates, (value.start, value.stop, value.step)))
            if not isinstance(value, Tensor):
                return value
            label = self._labels[id(value)]
            given[label] = node_of(template.tensors[label])
            return template.tensors[label]

        args, kwargs = _mapped(templates, (args, kwargs))
        try:
            leaves, spec = pytree.tree_flatten(function(*args, **kwargs))
        except Exception as error:
            raise Unequal(f"{function.__name__} raises") from error
        nodes = nodes_after(before)
        check_nodes(function, nodes)
        template.own.update(nodes)
        if any(memory_of(target) not in template.own for node in nodes for target in written(node)):
            raise Unequal("it writes to a tensor from outside")
        first_new = len(template.tensors)
        leaves = [self._result(leaf, function, bool(nodes)) for leaf in leaves]
        now = {label: node_of(template.tensors[label]) for label in (*given, *range(first_new, len(template.tensors)))}
        changed = {label: node for label, node in now.items() if given.get(label) is not node}
        return _Call(key, Stamp(nodes), leaves, spec, changed, self._origins.current)

    def _result(self, leaf: Any, function: Callable[..., Any], has_nodes: bool) -> Any:
        if function == REQUIRES_GRAD or (leaf is None and has_nodes):
            return leaf
        tensors = self.template.tensors
        if (label := next((label for label, tensor in enumerate(tensors) if tensor is leaf), None)) is not None:
            return _Label(label)
        if not isinstance(leaf, Tensor) or not has_nodes:
            raise Unequal(f"{function.__name__} returns what no node shows")
        tensors.append(leaf)
        return _Label(len(tensors) - 1)

    def _follow(self, key: Hashable, function: Callable[..., Any]) -> Any:
        calls = self.template.calls
        if self._count == len(calls) or (call := calls[self._count]).key != key:
            raise Unequal(f"it makes another call, of {function.__name__}")
        self._count += 1
        self._match_origin(call.origin)
        if not self._learns:
            call.stamp.press(self._graph, self.copies)
        with without_function_modes():
            leaves = [self._stand_in(leaf.number) if type(leaf) is _Label else leaf for leaf in call.leaves]
        for label, node in call.nodes.items():
            track(self._stand_in(label), self.copies.get(node, node))
        self._note_progress()
        return leaves[0] if call.spec.is_leaf() else pytree.tree_unflatten(leaves, call.spec)

    def _stand_in(self, label: int) -> Tensor:
        if label == len(self._tensors):
            self._label(made := fake_like(self.template.tensors[label]))
            return made
        if (known := self._tensors[label]()) is None:
            raise Unequal("a call returns a tensor that it was not given")
        return known

    def _match_origin(self, templates: Origin) -> None:
        if self.origins.setdefault(templates, self._origins.current) != self._origins.current:
            raise Unequal("it makes its calls from other modules")

    def _note_progress(self) -> None:
        self._last, self._sequence_number = last_node(self._graph), next_sequence_number()

    def _check_progress(self) -> None:
        """Refuse what has reached the tracer or autograd other than by a call, as a custom function does."""
        if self._sequence_number != next_sequence_number() or not all(map(is_number, nodes_after(self._last))):
            raise Unequal("it runs a custom function or an extension")


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {name: _mapped(function, item) for name, item in value.items()}
    return type(value)(_mapped(function, item) for item in value) if type(value) in (tuple, list) else function(value)
