"""Proves that scaling a trace's tangent scales its gradients alike.

torch's own derivatives are linear. A custom function's backward or a hook need not be, so with one in the model, an op
is taken to be linear only if the table of rules says so.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from torch import Tensor, fx

from ..ir import Role
from ..ir.aten import OPAQUE, Trace, arguments, viewed, written
from .rows import op_name
from .rules import Linear, reads_values, rule_for

#: The names under which ops take the tensors of values that they add up or put together.
_TERMS = {"self", "other", "tensors", "src", "source", "value", "values", "real", "imag"}


def is_zero(node: fx.Node) -> bool:
    """Whether a call makes a tensor of zeros."""
    name = op_name(node)
    filled = name in ("full", "full_like", "new_full", "scalar_tensor") and bool(node.args[-1] == 0)
    return filled or name in ("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")


def zeros_in(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that are zero whatever the graph is given."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if is_zero(node) or (node.op == "call_function" and is_linear_in(node, found, found)):
            found.add(node)
    return found


def is_linear_in(node: fx.Node, varying: Collection[fx.Node], zeros: Collection[fx.Node]) -> bool:
    """Whether an op reads some of the `varying` nodes, and is a linear function of them."""
    if not any(source in varying for source in reads_values(node)):
        return False
    name, fake = op_name(node), node.meta.get("val")
    if node.target is operator.getitem:
        return True
    linear = Linear.FIRST if viewed(node) else rule_for(node.target).linear
    if linear is None:
        return False
    if isinstance(fake, Tensor) and not (fake.is_floating_point() or fake.is_complex()):
        return False
    given = arguments(node)
    places = [key for key, value in given.items() for item in _items(value) if _is_among(item, varying)]
    if given.get("rounding_mode") or given.get("reduce") or node.target.__name__ == "view.dtype":  # type: ignore[union-attr]
        return False
    if linear is Linear.TERMS:
        unread = {"self"} if name in ("copy", "fill") else set()
        terms = [item for key in given.keys() & _TERMS - unread for item in _items(given[key])]
        known = (_is_among(t, varying) or _is_among(t, zeros) or (not isinstance(t, fx.Node) and t == 0) for t in terms)
        return _TERMS.issuperset(places) and all(known)
    if linear is Linear.GRADIENT:
        return len(places) == 1 and places[0].startswith("grad")
    if linear is Linear.EITHER:
        return len(places) == 1
    return places == [next(iter(given))]


def backward_is_linear(trace: Trace) -> bool:
    """Opaque modules are taken to be linear. The runtime finds out at each call whether they are."""
    if not trace.custom_backward:
        return True
    zeros = zeros_in(trace.graph)
    linear = {node for node in trace.graph.find_nodes(op="placeholder") if node.meta["value"].role is Role.TANGENT}
    flowing = set(linear)
    for node in trace.graph.nodes:
        sources = flowing.intersection(reads_values(node)) if node.op == "call_function" else set()
        if sources:
            if written(node):  # a buffer that records a gradient cannot be scaled afterwards
                return False
            flowing.add(node)
            if sources <= linear and (node.target is OPAQUE or is_linear_in(node, linear, zeros)):
                linear.add(node)
    return all(node in linear or node in zeros for key, node in trace.results.items() if key.role is Role.GRADIENT)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_among(item: Any, nodes: Collection[fx.Node]) -> bool:
    return isinstance(item, fx.Node) and item in nodes
