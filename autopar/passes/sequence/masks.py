"""Takes the ops that make an attention mask out of a trace, as a recipe on a few vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...analysis import einsums
from ...analysis.rules import rule_for
from ...analysis.tokens import FILLS, shape_of
from ...ir.aten import add_node, arguments, aten, has_effect, owner, written
from ...ir.region import size_node
from ...ir.values import Size
from ...kernels.recipes import Earlier, RecipeStep, recipe_text
from ...torch_compat.tracing import faking, mode_of

#: For each dimension of a tensor, which of the scores' four it is.
Axes = tuple[int, ...]
#: Those of a tensor with rows and heads in one dimension, as `nn.MultiheadAttention` has them.
_MERGED = (-2, 2, 3)

_CONSTANTS: dict[Any, int | None] = FILLS | {
    aten.scalar_tensor.default: None,
    aten.zeros_like.default: 0,
    aten.ones_like.default: 1,
    aten.full_like.default: None,
}
_KEEPING = (aten.alias.default, aten.clone.default, aten.unsqueeze.default)
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


def is_square(tensor: fx.Node) -> bool:
    """Whether a mask has values of its own for each query and each key."""
    return len(shape := shape_of(tensor)) > 1 and 1 not in shape[-2:]


def makers_of_squares(tensors: Sequence[fx.Node]) -> list[fx.Node]:
    """The calls that make those of a recipe's tensors which grow with the square of the length."""
    return [owner(tensor) for tensor in tensors if is_square(tensor) and owner(tensor).op != "placeholder"]


class RecipeWriter:
    """Writes the recipes of one graph's masks. Layers with equal masks get the same tensors."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._leaves = graph, dict[Hashable, fx.Node]()
        self._changing = {owner(target) for node in graph.nodes for target in written(node)}

    def write(self, mask: fx.Node, reader: fx.Node) -> tuple[list[fx.Node], str]:
        """Return a mask's tensors and its recipe. New nodes stand before `reader`."""
        self._reader, self._steps = reader, dict[tuple[fx.Node, Axes], RecipeStep]()
        self._mask, self._tensors = mask, dict[fx.Node, None]()
        with self._graph.inserting_before(reader), faking(mode_of(mask.meta["val"])):
            self._visit(mask, tuple(range(4 - len(shape_of(mask)), 4)), True)
        places = {key: Earlier(place) for place, key in enumerate([*self._tensors, *self._steps])}
        steps = [
            step._replace(args=[places[arg] if isinstance(arg, fx.Node | tuple) else arg for arg in step.args])
            for step in self._steps.values()
        ]
        return list(self._tensors), recipe_text(steps)

    def _visit(self, node: fx.Node, axes: Axes, has_dims: bool) -> Any:
        """Return the key of a value. One that `has_dims` must keep some, or it would count less in a result's dtype."""
        if is_square(node) and (same := _same_values(node, axes, shape_of(self._mask))):
            return self._visit(*same, True)
        if not (is_square(node) and (step := _step_of(node))):
            leaf = self._leaf(node, axes, has_dims)
            self._tensors[leaf] = None
            return leaf
        if (node, axes) not in self._steps:
            ranks = [len(shape_of(arg)) if isinstance(arg, fx.Node) else None for arg in step.args]
            args = [
                arg if rank is None else self._visit(arg, axes[len(axes) - rank :], rank > 0)
                for arg, rank in zip(step.args, ranks)
            ]
            self._steps[node, axes] = step._replace(args=args)
        return node, axes

    def _leaf(self, node: fx.Node, axes: Axes, has_dims: bool) -> fx.Node:
        add, fake, value = (
            functools.partial(add_node, self._graph, like=self._reader),
            node.meta["val"],
            _value_of(node),
        )
        where = node, axes, shape_of(self._mask)[:2] if _MERGED[0] in axes else ()
        key = (*where, has_dims) if value is None else (repr(value), fake.dtype, fake.device, has_dims)
        if key in self._leaves:
            return self._leaves[key]
        if value is not None:
            node = add(aten.full.default, [1] * 4 * has_dims, value, dtype=fake.dtype, device=fake.device)
        else:
            memory = owner(node)
            if memory in self._changing or (memory.op == "placeholder" and not is_square(node)):
                node = add(aten.clone.default, node)  # backward reads it, and it may change until then
            sizes = dict(zip(axes, fake.shape))
            if dict(zip(axes, shape_of(node))).get(_MERGED[0], 1) != 1:
                sizes |= enumerate(self._mask.meta["val"].shape[:2])
            if has_dims and axes != (0, 1, 2, 3):
                shape = [size_node(self._graph, sizes.get(axis, 1), self._reader) for axis in range(4)]
                node = add(aten.reshape.default, node, shape)
        self._leaves[key] = node
        return node


def _value_of(node: fx.Node) -> Any:
    """The number that fills a tensor, if one does."""
    if node.target not in _CONSTANTS:
        return None
    value = arguments(node).get("fill_value", arguments(node).get("s", _CONSTANTS[node.target]))
    return None if isinstance(value, fx.Node) else value


def _same_values(node: fx.Node, axes: Axes, mask: tuple[Size, ...]) -> tuple[fx.Node, Axes] | None:
    """The operand that a call only broadcasts or shows in another shape, and its axes. One of size 1 may have -1."""
    if node.op != "call_function" or getattr(node.target, "namespace", None) != "aten" or not node.all_input_nodes:
        return None
    source, shape = node.all_input_nodes[0], shape_of(node)
    if node.target is aten.expand.default:
        return source, axes[len(axes) - len(shape_of(source)) :]
    if node.target is aten.slice_scatter.default:
        written_over = arguments(node)["src"]
        is_all = shape_of(written_over) == shape and written_over.meta["val"].dtype == node.meta["val"].dtype
        return (written_over, axes) if is_all else None
    if node.target is aten.slice.Tensor and source.target is aten.constant_pad_nd.default:  # for a kernel's alignment
        unpadded, sides = source.all_input_nodes[0], arguments(source)["pad"]
        if len(sides) == 2 and sides[0] == 0 and not arguments(node)["start"] and arguments(node)["step"] == 1:
            source = unpadded
    if node.target is aten.slice.Tensor:
        return (source, axes) if shape_of(source) == shape else None
    is_reshape = rule_for(node.target).einsum is einsums.reshaped and node.target is not aten.view.dtype
    if node.target in _KEEPING or is_reshape:
        kept = [(size, axis) for size, axis in zip(shape, axes) if size != 1]
        if [size for size in shape_of(source) if size != 1] == [size for size, _ in kept]:
            following = (axis for _, axis in kept)
            return source, tuple(-1 if size == 1 else next(following) for size in shape_of(source))
        forms = {(0, 1, 2, 3): mask, _MERGED: (math.prod(mask[:2]), *mask[2:])}
        if len(mask) == 4 and forms.get(axes) == shape:
            return next(((source, each) for each, form in forms.items() if form == shape_of(source)), None)
    return None


def _step_of(call: fx.Node) -> RecipeStep | None:
    """A call as a step, with nodes for its tensors, if each of its elements comes from theirs at the same place."""
    if call.op != "call_function" or getattr(call.target, "namespace", None) != "aten" or has_effect(call):
        return None
    fake, target = call.meta["val"], call.target
    if target in (aten._to_copy.default, aten.copy.default):
        source: Any = call.args[target is aten.copy.default]
        is_cast = source.meta["val"].device == fake.device and bool(shape_of(source))
        return RecipeStep(aten._to_copy.default, [source], {"dtype": fake.dtype}) if is_cast else None
    is_pointwise = torch.Tag.pointwise in target.tags or target.overloadpacket is aten.masked_fill  # type: ignore[union-attr]
    others = [arg for arg in call.args if not (isinstance(arg, fx.Node) and isinstance(arg.meta["val"], Tensor))]
    if is_pointwise and all(isinstance(value, _PLAIN) for value in (*others, *call.kwargs.values())):
        return RecipeStep(target, call.args, dict(call.kwargs))
    return None
