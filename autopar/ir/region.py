"""Regions: stretches of computation with no communication inside."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from .aten import add_node, aten, owner, remove_dead
from .loops import resolve_shortcuts, shortcut
from .values import Role, Value, size_of

#: The roles of a region's operands that are sums of a weight's gradients, to which it adds.
SUMS = (Role.PENDING, Role.GRADIENT)


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """About one layer's forward or backward.

    `body` is a graph of ATen ops from the operands to the results, or a function that runs an opaque module eagerly.
    Unless the strategy has plugins, equal regions share one graph.
    """

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    body: fx.Graph | Callable[..., Any]
    #: Positions of the operands that carry gradient. Any of them may be None, which stands for zero.
    tangents: frozenset[int] = frozenset()
    layer: str = ""  # the label of its block
    for_owner: bool = False  # of a tensor group, only the member whose batch it is runs it
    batch: int | None = None  # the member of the tensor group on whose own batch it works
    routed: bool = False  # it runs at the experts, and so even if this rank has no rows of its own

    def __repr__(self) -> str:
        return f"region.{self.name}"

    def without(self, absent: Collection[int], observed: bool = False) -> Region:
        """This region for when the tangents at these positions are None. A result that only they feed is None.

        If the script's hooks have `observed` the gradient of an output, no shortcut may skip it.
        """
        if not isinstance(self.body, fx.Graph):
            return self
        if not absent and not self.body.find_nodes(op="call_function", target=shortcut):
            return self
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.body, {}))
        operands = graph.find_nodes(op="placeholder")
        flowing = {operands[position] for position in self.tangents}
        zero = {operands[position] for position in absent}
        resolve_shortcuts(graph, () if observed else zero)
        for node in list(graph.nodes):
            sources = [source for source in node.all_input_nodes if source in flowing]
            if node.op == "output":
                node.args = fx.map_arg(node.args, lambda result: None if result in zero else result)
            elif sources and zero.issuperset(node.all_input_nodes if node.target is aten.add.Tensor else sources):
                flowing.add(node)
                zero.add(node)
            elif sources:
                flowing.add(node)
                with graph.inserting_before(node):
                    if replacement := _drop_zeros(node, zero):
                        flowing.add(replacement)
        remove_dead(graph)
        separate_gradients(graph, self.results)
        return replace(self, body=graph)


@dataclass(frozen=True)
class OpaqueBody:
    """An opaque call, of whose results those at `positions` are wanted."""

    function: Callable[..., Any]
    positions: tuple[int, ...]

    def __call__(self, frame: Any, *operands: Any) -> list[Any]:
        results = self.function(frame, *operands)
        return [results[position] for position in self.positions]


@dataclass(frozen=True)
class StartBody:
    """An opaque call that runs layer by layer. The regions of its layers follow, and return its results.

    The first of those begins with the call's operands at the positions in `common`. The other operands are None.
    """

    function: Callable[..., Any]
    common: tuple[int, ...]
    count: int

    def __call__(self, frame: Any) -> list[Any]:
        frame.cursor.arrive(must=True)
        given, frame.made, frame.by_layer = dict(zip(self.common, frame.cursor.operands())), {}, True
        frame.made.update(enumerate(self.function(frame, *map(given.get, range(self.count)))))
        frame.by_layer = False
        return []


@dataclass(frozen=True)
class LayerBody:
    """A layer of such a call. It returns the results at `positions`, as far as the call has made them."""

    positions: tuple[int, ...]

    def __call__(self, frame: Any, *operands: Any) -> list[Any]:
        results = {position: frame.made.pop(position, None) for position in set(self.positions)}
        return [results[position] for position in self.positions]


@dataclass(frozen=True)
class IdleBody:
    """Stands for a region that has nothing to do on this rank. It passes on the sums of gradients that it is given."""

    positions: tuple[int | None, ...]  # for each result, the operand that it is

    @staticmethod
    def of(operands: Sequence[Value], results: Sequence[Value]) -> IdleBody:
        sums = {value.name: place for place, value in enumerate(operands) if value.role in SUMS}
        return IdleBody(tuple(sums.get(value.name) if value.role is Role.GRADIENT else None for value in results))

    def __call__(self, frame: Any, *operands: Any) -> list[Any]:
        return [None if position is None else operands[position] for position in self.positions]


def _drop_zeros(node: fx.Node, zero: set[fx.Node]) -> fx.Node | None:
    """Rewrite a node of which only some tangents are zero. Return what replaces it, if anything does."""
    graph = node.graph
    missing = [source for source in node.all_input_nodes if source in zero]
    if missing and node.target is aten.add.Tensor and not node.kwargs:
        (other,) = (source for source in node.all_input_nodes if source not in zero)
        if _layout(other) == _layout(node):
            node.replace_all_uses_with(other)
            return other
    for source in missing:
        fake = source.meta["val"]
        shape = [size_node(graph, size) for size in fake.shape]
        zeros = graph.call_function(aten.zeros.default, (shape,), {"dtype": fake.dtype, "device": fake.device})
        zeros.meta["val"] = fake.new_zeros(fake.shape)
        node.replace_input_with(source, zeros)
    return None


def _layout(node: fx.Node) -> tuple[Any, ...]:
    fake = node.meta["val"]
    return fake.dtype, *map(size_of, fake.shape)


#: The functions in sizes' formulas, by their names in sympy. The first kind combines any number of operands in turn.
_COMBINING: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}
_UNARY: dict[str, Callable[..., Any]] = {
    "Abs": operator.abs,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
}


def is_computable(size: Any) -> bool:
    """Whether `compute_size` knows every function in a size's formula."""
    if isinstance(size, int) or size.is_Integer or size.is_Float or size.is_Symbol:
        return True
    if size.is_Pow and not (size.exp.is_Integer and size.exp > 0):  # a fraction
        return False
    known = type(size).__name__ in (_UNARY if len(size.args) == 1 else _COMBINING)
    return known and all(map(is_computable, size.args))


def compute_size(size: Any, symbol: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    """Work out a formula from the value of each `symbol`, with `apply(function, *operands)` for each step."""
    if size.is_Integer or size.is_Float:
        return int(size) if size.is_Integer else float(size)
    if size.is_Symbol:
        return symbol(size)
    result, *rest = (compute_size(part, symbol, apply) for part in size.args)
    if not rest:
        return apply(_UNARY[type(size).__name__], result)
    for operand in rest:
        result = apply(_COMBINING[type(size).__name__], result, operand)
    return result


def size_node(graph: fx.Graph, size: Any, like: fx.Node | None = None) -> Any:
    """A traced size as an argument: a number, or nodes that compute it from the graph's `SIZE` placeholders."""
    expression = size_of(size)
    if isinstance(expression, int):
        return expression
    symbols = {
        node.meta["value"].name: node
        for node in graph.find_nodes(op="placeholder")
        if node.meta["value"].role is Role.SIZE
    }
    apply = functools.partial(add_node, graph, like=like or symbols[min(symbols)])
    return compute_size(expression, lambda symbol: symbols[symbol.name], apply)


def separate_gradients(graph: fx.Graph, results: tuple[Value, ...]) -> None:
    """Give each weight's gradient contiguous memory of its own: it is reduced and accumulated in place."""
    output = graph.output_node()
    nodes: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    sharers = Counter(owner(node) for node in nodes if node is not None)
    for position, (node, value) in enumerate(zip(nodes, results)):
        if node is None or value.role is not Role.GRADIENT:
            continue
        memory = owner(node)
        fake = node.meta["val"]
        if memory.op == "placeholder" or sharers[memory] > 1 or not fake.is_contiguous() or fake.is_conj():
            sharers[memory] -= 1
            with graph.inserting_before(output):
                nodes[position] = add_node(
                    graph, aten.clone.default, node, memory_format=torch.contiguous_format, like=node
                )
    output.args = (tuple(nodes),)
