"""Gives attention its causal fast path back.

Traced models build a dense mask, since they may not look at values. Flash attention takes no mask, and the other
kernels cannot skip what one hides. A mask that no input, buffer or size affects is therefore looked at once, here.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .._torch import outside_tracing
from ..ir import aten as graphs
from ..ir.aten import aten

#: A mask is evaluated in blocks of rows, of about this many elements.
BLOCK_ELEMENTS = 2**22
#: A mask stays if that would take a larger tensor than this whole.
WHOLE_ELEMENTS = 2**26

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
#: These read only the type of their first operand.
_LIKE = (aten.new_ones, aten.new_zeros, aten.new_full, aten.ones_like, aten.zeros_like, aten.full_like)
_COPIES = (aten._to_copy.default, aten.alias.default, aten.detach.default)


class _Mask(Enum):
    CAUSAL = auto()
    OPEN = auto()  # hides nothing
    OTHER = auto()


class SimplerMasks(TorchFunctionMode):
    """While tracing, replaces a constant causal mask by `is_causal=True`, and drops one that hides nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[fx.Node, int, int], _Mask] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            given = dict(zip(_PARAMETERS, args)) | (kwargs or {})
            if given.get("attn_mask") is not None and not given.get("is_causal"):
                kind = self._classify(given["attn_mask"], given["query"], given["key"])
                if kind is not _Mask.OTHER:
                    return func(**given | {"attn_mask": None, "is_causal": kind is _Mask.CAUSAL})
        return func(*args, **kwargs or {})

    def _classify(self, mask: Tensor, query: Tensor, key: Tensor) -> _Mask:
        mode: Any = get_proxy_mode()
        slot = mode and get_proxy_slot(mask, mode.tracer, None)
        rows, columns = query.shape[-2], key.shape[-2]
        if not slot or not _is_static([rows, columns]) or not (mask.dtype == torch.bool or mask.is_floating_point()):
            return _Mask.OTHER
        if mask.dim() < 2 or mask.shape[-2] not in (1, rows) or mask.shape[-1] not in (1, columns):
            return _Mask.OTHER
        node = slot.proxy.node
        while node.target is aten.expand.default and not _is_overwritten(node, set()):
            node = node.args[0]
        if (recipe := _recipe(node)) is None:
            return _Mask.OTHER
        if (node, rows, columns) not in self._known:
            with outside_tracing(), torch.autocast(mask.device.type, enabled=False):
                self._known[node, rows, columns] = _judge(_blocks(recipe, mode.tracer.root, rows, columns), columns)
        return self._known[node, rows, columns]


def _is_static(sizes: Any) -> bool:
    return all(type(size) is int for size in sizes)


def _sources(node: fx.Node) -> list[fx.Node]:
    like = getattr(node.target, "overloadpacket", None) in _LIKE
    return node.all_input_nodes[like:]


def _recipe(mask: fx.Node) -> list[fx.Node] | None:
    """The nodes that compute a mask, in order, if it is the same in every call."""
    found, todo = set(), [mask]
    while todo:
        if (node := todo.pop()) in found:
            continue
        if node.op == "get_attr":  # a literal; a tensor from elsewhere might be edited between calls
            constant = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        else:
            known = node.target is operator.getitem or getattr(node.target, "namespace", None) == "aten"
            constant = known and not graphs.is_random(node) and not graphs.is_number(node)
        if not constant or not _is_static(_shape(node)):
            return None
        found.add(node)
        todo += _sources(node)
    return None if any(_is_overwritten(node, found) for node in found) else sorted(found)


def _is_overwritten(node: fx.Node, recipe: set[fx.Node]) -> bool:
    """Whether an op outside the recipe writes this node's memory, as `mask[:, 0] = True` does through a view."""
    return any(
        node in graphs.written(user) or (graphs.viewed(user) is node and _is_overwritten(user, recipe))
        for user in node.users
        if user not in recipe
    )


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ()))


def _blocks(recipe: list[fx.Node], literals: Any, rows: int, columns: int) -> Iterator[tuple[range, Tensor]]:
    """The mask's values, some rows at a time. Nothing, if that would take too much memory."""
    mask, by_rows = recipe[-1], set[fx.Node]()
    for node in reversed(recipe) if not any(map(graphs.is_mutation, recipe)) else ():
        readers = [user for user in node.users if user in recipe]
        if _is_rowwise(node) and _shape(node)[-2:-1] == (rows,) and by_rows.issuperset(readers):
            by_rows.add(node)
    if any(math.prod(_shape(node)) > WHOLE_ELEMENTS for node in recipe if node not in by_rows):
        return
    whole: dict[fx.Node, Any] = {}
    for node in recipe:
        if node not in by_rows:
            whole[node] = getattr(literals, str(node.target)) if node.op == "get_attr" else _evaluate(node, whole)
    step = max(1, BLOCK_ELEMENTS // max(1, math.prod(_shape(mask)[:-2]) * columns))
    for first in range(0, rows, step):
        block = range(first, min(first + step, rows))
        values = {n: x[..., first : block.stop, :] if _shape(n)[-2:-1] == (rows,) else x for n, x in whole.items()}
        for node in filter(by_rows.__contains__, recipe):
            if node.target is aten.expand.default:
                values[node] = values[node.all_input_nodes[0]].expand(*_shape(node)[:-2], len(block), _shape(node)[-1])
            else:
                values[node] = _evaluate(node, values)
        yield block, values[mask]


def _is_rowwise(node: fx.Node) -> bool:
    if getattr(node.target, "overloadpacket", None) in _LIKE:
        return False
    return node.target in (*_COPIES, aten.expand.default) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    def value(source: fx.Node) -> Any:
        if source in _sources(node):
            return values[source]
        fake = source.meta["val"]
        shape = fake.shape if _is_static(fake.shape) else ()
        return torch.empty((), dtype=fake.dtype, device=fake.device).expand(shape)

    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _judge(blocks: Iterator[tuple[range, Tensor]], columns: int) -> _Mask:
    possible = None
    for rows, block in blocks:
        shown = block if block.dtype == torch.bool else block == 0
        hidden = ~block if block.dtype == torch.bool else block <= torch.finfo(block.dtype).min
        numbers = torch.arange(rows.start, rows.stop, device=block.device)
        causal = torch.arange(columns, device=block.device) <= numbers[:, None]
        fits = {_Mask.OPEN: shown.all(), _Mask.CAUSAL: torch.where(causal, shown, hidden).all()}
        if not (possible := [kind for kind in possible or fits if fits[kind]]):
            break
    return possible[0] if possible else _Mask.OTHER
