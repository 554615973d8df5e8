"""Removes the needless work that autograd's formulas leave in a region. No rule changes a value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from .aten import addresses_storage, arguments, aten, owner, remove_dead, written
from .values import size_of

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_BY_A_NUMBER = (aten.mul.Scalar, aten.mul.Tensor, aten.div.Scalar, aten.div.Tensor)


def simplify(body: fx.Graph) -> None:
    """Remove needless ops from a region's body, in place.

    Results keep the memory that they had: their own, or the operand's that they viewed.
    """
    if any(map(written, body.nodes)):  # a copy of a buffer must not become the buffer itself
        return
    # These need memory of their own: the results', and any that is addressed by an offset into its storage.
    own = {owner(node) for node in body.nodes if addresses_storage(node) or body.output_node() in node.users}
    for node in list(body.nodes):
        if node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            with body.inserting_before(node):
                simpler = _shorter_view(node) or _joined_slices(node)
                if simpler is None and node not in own:
                    simpler = _identity(node) or _scaled_before_expanding(node)
            if simpler is not None:
                node.replace_all_uses_with(simpler)
                if node in own:
                    own.add(simpler)
    remove_dead(body)


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(size_of, node.meta["val"].shape))


def _add(like: fx.Node, target: Any, *args: Any) -> fx.Node:
    node = like.graph.call_function(target, args)
    node.meta.update(val=like.meta["val"], origin=like.meta.get("origin"))
    return node


def _shorter_view(node: fx.Node) -> fx.Node | None:
    """Shorten a double transpose or a chain of reshapes. Return the node that can replace this one, if any."""

    source: Any = node.args[0] if node.args else None
    if node.target is aten.t.default and source.target is aten.t.default:
        return source.args[0]
    if node.target in _RESHAPES:
        if source.target in _RESHAPES:
            source = source.args[0]
            node.update_arg(0, source)
        if _shape(source) == _shape(node):
            return source
    return None


def _keeps_floats(node: fx.Node) -> bool:
    """Whether an op of a tensor and a plain number gives floats of the tensor's own type."""
    source, number = node.args[:2]
    if not isinstance(source, fx.Node) or not isinstance(number, int | float) or node.kwargs:
        return False
    return bool(node.meta["val"].is_floating_point() and source.meta["val"].dtype == node.meta["val"].dtype)


def _identity(node: fx.Node) -> fx.Node | None:
    """The operand of `x * 1`, `x / 1` or `x ** 1`, if its strides match. A square's derivative has a first power."""
    if node.target in (aten.pow.Tensor_Scalar, *_BY_A_NUMBER) and _keeps_floats(node) and node.args[1] == 1:
        source: Any = node.args[0]
        return source if _strides(source) == _strides(node) else None
    return None


def _strides(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(size_of, node.meta["val"].stride()))


def _scaled_before_expanding(node: fx.Node) -> fx.Node | None:
    """Turn `expand(x) * c` into `expand(x * c)`, and a division likewise.

    A mean's backward divides every element, where one for each row would do.
    """
    expanded: Any = node.args[0] if node.target in _BY_A_NUMBER and _keeps_floats(node) else None
    if expanded is None or expanded.target is not aten.expand.default:
        return None
    for user in node.users:
        # Another operand must give the user's result the layout that this one did.
        others = [other for other in user.all_input_nodes if other is not node]
        if torch.Tag.pointwise not in getattr(user.target, "tags", ()) or len(others) != 1:
            return None
        if not isinstance(others[0].meta["val"], Tensor) or _strides(others[0]) != _strides(user):
            return None
    small = _add(expanded.args[0], node.target, expanded.args[0], node.args[1])
    return _add(expanded, aten.expand.default, small, *expanded.args[1:])


def _joined_slices(node: fx.Node) -> fx.Node | None:
    """Replace a sum of two adjoining zero-padded slices with a `cat`.

    Autograd makes such a sum from the gradients of a tensor's two halves.
    """
    terms: Any = node.args if node.target is aten.add.Tensor and not node.kwargs else ()
    if not terms or not all(getattr(term, "target", None) is aten.slice_backward.default for term in terms):
        return None
    if any(_shape(term) != _shape(node) or term.meta["val"].dtype != node.meta["val"].dtype for term in terms):
        return None
    parts = sorted(map(arguments, terms), key=lambda part: part["start"] != 0)
    dim = parts[0]["dim"]
    if any(part["dim"] != dim or part["step"] != 1 for part in parts) or parts[0]["start"] != 0:
        return None
    first, second = (part["grad_output"] for part in parts)
    if parts[1]["start"] != _shape(first)[dim] or _shape(first)[dim] + _shape(second)[dim] != _shape(node)[dim]:
        return None
    if any(_strides(half)[1] == 1 for half in (first, second) if len(_shape(half)) > 3):
        return None  # `cat` would keep channels last
    return _add(node, aten.cat.default, [first, second], dim)
