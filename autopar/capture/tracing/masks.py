"""Works out what an attention mask hides, if nothing but sizes affects it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...analysis import einsums
from ...analysis.rules import OperandUse, rule_for
from ...ir import aten as graphs
from ...ir.aten import aten
from ...ir.values import Size, Sizes, evaluate, size_of
from ...torch_compat.tracing import outside_tracing
from . import intervals
from .intervals import Intervals

#: A mask that is no `Intervals` is evaluated in blocks of rows, of about this many elements.
BLOCK_ELEMENTS = 2**22
#: A mask stays if that would take a larger tensor than this whole.
WHOLE_ELEMENTS = 2**26
#: Up to this size the host evaluates a mask itself. Beyond it, waiting for the device takes less time.
HOST_ELEMENTS = 2**26

_Shapes = dict[fx.Node, list[int]]


class Pattern(Enum):
    OPEN = auto()  # hides nothing
    CAUSAL = auto()


class Mask:
    """The ops that compute a mask from sizes, copied out of the trace, which goes on to be rewritten.

    `shape` is the mask's last two dimensions, and `scores` those of what it is added to.
    """

    def __init__(self, recipe: list[fx.Node], literals: Any, shape: list[Size], scores: list[Size]) -> None:
        self._shape, self._scores, self._device = shape, scores, recipe[-1].meta["val"].device
        self._graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        sizes = [*shape, *scores]
        for node in recipe:
            fake = node.meta.get("val")
            target: Any = node.target
            args: Any = node.args
            kwargs = node.kwargs
            if node.op == "get_attr":
                target, args = _literal, (_Literal(getattr(literals, target)),)
            elif isinstance(fake, torch.SymInt):
                target, args, kwargs = evaluate, (size_of(fake),), {}
                sizes.append(size_of(fake))
            elif _is_like(node):
                like = node.all_input_nodes[0].meta["val"]
                sizes += _sizes(like)
                blank = self._graph.call_function(_blank, (_sizes(like), like.dtype, like.device))
                args, kwargs = fx.map_arg((args[1:], kwargs), copies.__getitem__)
                args = (blank, *args)
            else:
                args, kwargs = fx.map_arg((args, kwargs), copies.__getitem__)
            copies[node] = self._graph.call_function(target, args, kwargs)
            copies[node].meta["shape"] = _sizes(fake)
        self._result = copies[recipe[-1]]
        self.symbols = tuple({symbol for size in sizes if isinstance(size, sympy.Expr) for symbol in size.free_symbols})
        #: Equal for masks that are computed alike, as those of a model's layers often are.
        self.key = (str(self._graph), *shape, *scores)

    def patterns(self, sizes: Sizes) -> list[Pattern]:
        """Those that the mask follows at these sizes."""
        rows, columns = scores = [evaluate(size, sizes) for size in self._scores]
        if any(evaluate(size, sizes) not in (1, full) for size, full in zip(self._shape, scores)):
            return []
        nodes, by_rows = list(self._graph.nodes), set[fx.Node]()
        shapes = {node: [evaluate(size, sizes) for size in node.meta.get("shape", ())] for node in nodes}
        for node in reversed(nodes) if not any(map(graphs.is_mutation, nodes)) else ():
            if _is_rowwise(node) and shapes[node][-2:-1] == [rows] and by_rows.issuperset(node.users):
                by_rows.add(node)
        if any(math.prod(shapes[node]) > WHOLE_ELEMENTS for node in nodes if node not in by_rows):
            return []
        rowwise = {node: shapes[node] for node in nodes if node in by_rows}
        on_host = rows * columns <= HOST_ELEMENTS
        with outside_tracing(), torch.autocast("cpu", enabled=False):
            try:
                read = self._others(rowwise, sizes, on_host=True)
                if (shown := self._intervals(rowwise, read, sizes, columns)) is not None:
                    causal = torch.arange(1, rows + 1, device="cpu").clamp(max=columns)
                    fits = {Pattern.OPEN: shown.are(0, columns), Pattern.CAUSAL: shown.are(0, causal)}
                    return [pattern for pattern in fits if fits[pattern]]
                with torch.autocast("cpu" if on_host else self._device.type, enabled=False):
                    read = read if on_host else self._others(rowwise, sizes, on_host=False)
                    return _judge(self._blocks(rowwise, read, sizes, rows, columns, on_host), columns)
            except (RuntimeError, IndexError):  # with its mask kept, the call fails as it does eagerly
                return []

    def _others(self, rowwise: _Shapes, sizes: Sizes, on_host: bool) -> dict[fx.Node, Any]:
        """Run the ops that need all rows at once. Returns what the others read, or the mask itself."""
        whole: dict[fx.Node, Any] = {}
        for node in self._graph.nodes:
            if node not in rowwise:
                whole[node] = _run(node, whole, sizes, on_host)
        return {node: _once(x) for node, x in whole.items() if node is self._result or rowwise.keys() & node.users}

    def _intervals(self, rowwise: _Shapes, read: dict[fx.Node, Any], sizes: Sizes, columns: int) -> Intervals | None:
        """The columns that each row shows, if that can be told without visiting them."""
        values = dict(read)
        for node, shape in rowwise.items():
            sources = [values[source] for source in node.all_input_nodes]
            if node.target is aten.expand.default:  # whatever reads it broadcasts
                values[node] = sources[0]
            elif shape[-1] == 1 and not any(isinstance(source, Intervals) for source in sources):
                values[node] = _run(node, values, sizes, on_host=True)
            else:
                values[node] = intervals.apply(node.target, fx.map_arg(node.args, values.__getitem__), columns)
            if values[node] is None:
                return None
        return intervals.as_intervals(values[self._result], columns)

    def _blocks(
        self, rowwise: _Shapes, read: dict[fx.Node, Any], sizes: Sizes, rows: int, columns: int, on_host: bool
    ) -> Iterator[tuple[range, Tensor]]:
        """The mask's values, some rows at a time."""
        tensors = {node: x for node, x in read.items() if isinstance(x, Tensor)}
        copies = math.prod(torch.broadcast_shapes(*(x.shape[:-2] for x in tensors.values())))
        step = max(1, BLOCK_ELEMENTS // max(1, copies * columns))
        for first in range(0, rows, step):
            block = range(first, min(first + step, rows))
            values = read | {n: x[..., first : block.stop, :] for n, x in tensors.items() if x.shape[-2:-1] == (rows,)}
            for node, shape in rowwise.items():
                if node.target is aten.expand.default:  # whatever reads it broadcasts
                    source = values[node.all_input_nodes[0]]
                    values[node] = source[(None,) * (len(shape) - source.dim())]
                else:
                    values[node] = _run(node, values, sizes, on_host)
            yield block, values[self._result]


def find_recipe(mask: fx.Node) -> list[fx.Node] | None:
    """The nodes that compute a mask, in order, if it is the same in all calls with the same sizes."""
    while mask.target is aten.expand.default and not _is_overwritten(mask, set()):
        mask = mask.all_input_nodes[0]
    found, todo = set(), [mask]
    while todo:
        if (node := todo.pop()) in found:
            continue
        found.add(node)
        if isinstance(node.meta.get("val"), torch.SymInt):
            continue
        if node.op == "get_attr":  # a literal; a tensor from elsewhere might be edited between calls
            constant = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        else:
            known = node.target is operator.getitem or getattr(node.target, "namespace", None) == "aten"
            constant = known and not graphs.is_random(node) and not graphs.is_number(node)
        if not constant:
            return None
        todo += node.all_input_nodes[_is_like(node) :]
    return None if any(_is_overwritten(node, found) for node in found) else sorted(found)


def _is_overwritten(node: fx.Node, recipe: set[fx.Node]) -> bool:
    """Whether an op outside the recipe writes this node's memory, as `mask[:, 0] = True` does through a view."""
    return not graphs.is_number(node) and any(
        node in graphs.written(user) or (graphs.viewed(user) is node and _is_overwritten(user, recipe))
        for user in node.users
        if user not in recipe
    )


def _is_like(node: fx.Node) -> bool:
    """Whether the op fills a tensor of its first operand's type with one value."""
    has_template = bool(node.args) and isinstance(node.args[0], fx.Node)
    return has_template and rule_for(node.target).reads is OperandUse.TYPE and not graphs.is_random(node)


def _is_rowwise(node: fx.Node) -> bool:
    rule = rule_for(node.target)
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return not _is_like(node) and (pointwise or (rule.layout and rule.einsum is einsums.elementwise))


def _sizes(fake: Any) -> tuple[Size, ...]:
    return tuple(map(size_of, getattr(fake, "shape", ())))


class _Literal:
    """Prints as the tensor's identity, and not as its rounded values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @functools.cached_property
    def on_host(self) -> Tensor:
        return self.tensor.cpu()

    def __repr__(self) -> str:
        return f"literal {id(self.tensor)}"


def _literal(literal: _Literal, on_host: bool) -> Tensor:
    return literal.on_host if on_host else literal.tensor


def _blank(shape: tuple[Size, ...], dtype: torch.dtype, device: torch.device, sizes: Sizes) -> Tensor:
    return torch.empty((), dtype=dtype, device=device).expand([evaluate(size, sizes) for size in shape])


def _run(node: fx.Node, values: dict[fx.Node, Any], sizes: Sizes, on_host: bool) -> Any:
    def given(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return values[argument]
        return torch.device("cpu") if on_host and isinstance(argument, torch.device) else argument

    operands: Any = (node.args, node.kwargs)
    args, kwargs = fx.node.map_aggregate(operands, given)
    target: Any = node.target
    if target is _literal:
        return _literal(args[0], on_host)
    return target(*args, sizes) if target in (evaluate, _blank) else target(*args, **kwargs)


def _once(value: Any) -> Any:
    """One of a batch of equal positions, so that the work does not grow with the batch."""
    if isinstance(value, Tensor) and value.numel() and not (value.is_floating_point() or value.is_complex()):
        for dim in range(value.dim() - 2):
            if value.shape[dim] > 1 and (value == value.narrow(dim, 0, 1)).all():
                value = value.narrow(dim, 0, 1)
    return value


def _judge(blocks: Iterator[tuple[range, Tensor]], columns: int) -> list[Pattern]:
    possible = None
    for rows, block in blocks:
        shown = block if block.dtype == torch.bool else block == 0
        hidden = ~block if block.dtype == torch.bool else block <= torch.finfo(block.dtype).min
        numbers = torch.arange(rows.start, rows.stop, device=block.device)
        causal = torch.arange(columns, device=block.device) <= numbers[:, None]
        fits = {Pattern.OPEN: shown.all(), Pattern.CAUSAL: torch.where(causal, shown, hidden).all()}
        if not (possible := [pattern for pattern in possible or fits if fits[pattern]]):
            break
    return possible or []
