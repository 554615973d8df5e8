"""Builds the loop that runs some calls of a trace on one chunk of tokens after another."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from ....analysis import einsums
from ....analysis.factors import OperandKey, Signature
from ....analysis.rules import rule_for
from ....analysis.tokens import (
    FILLS,
    SLICES,
    SUMS,
    TokenAnalysis,
    Unchunkable,
    looks_up_own_rows,
    maker_of,
    shape_of,
    sliced_dim,
    tensors_of,
)
from ....errors import PassError
from ....ir import Region, Role
from ....ir.aten import add_node, arguments, aten, is_number, remove_dead
from ....ir.loops import ADD_PRODUCT, Loop, LoopResult, Tokens, Window
from ....ir.rewrite import placeholders
from ....ir.values import Size, describe, size_of
from ....torch_compat.operators import schema_of
from ....torch_compat.symbols import SYMBOLIC, Symbols, example_of
from ....torch_compat.tracing import FakeMode, faking
from ..sums import sum_dtype


class Draft(NamedTuple):
    """A loop that is not in the graph yet, with the nodes that it reads and those that it stands for."""

    loop: Loop
    operands: list[fx.Node]
    calls: Sequence[fx.Node]
    results: Sequence[fx.Node]


class LoopBuilder:
    """Builds the loops of one graph. Equal layers get one and the same loop."""

    def __init__(self, graph: fx.Graph) -> None:
        self._sizes = {key.name: node for key, node in placeholders(graph, Role.SIZE).items()}
        self._known: dict[Hashable, Loop] = {}

    def draft(self, analysis: TokenAnalysis, calls: Sequence[fx.Node], results: Sequence[fx.Node], step: int) -> Draft:
        """Return the loop for these calls, which are in the graph's order. It leaves the graph as it is."""
        operands, window = _operands(analysis, calls), _window(analysis, calls)
        types = tuple(_type_of(analysis, result) for result in results)
        sizes = (analysis.count, *(window or ()), *(size for result in types for size in result.shape))
        symbols = tuple(sorted({symbol for size in sizes for symbol in sympy.sympify(size).free_symbols}, key=str))
        if any(symbol.name not in self._sizes for symbol in symbols):
            raise Unchunkable("the number of tokens depends on a tensor's values")
        key = analysis.count, step, window, types, _structure(analysis, operands, calls, results)
        if key not in self._known:
            body = _Body(analysis, step, operands, window is not None)
            for call in calls:
                body.add(call)
            region, forms = body.region(str(len(self._known)), results), tuple(tokens for _, tokens in operands)
            self._known[key] = Loop(region, body.symbol, step, analysis.count, symbols, window, forms, types)
        sources = [*(self._sizes[symbol.name] for symbol in symbols), *(node for node, _ in operands)]
        return Draft(self._known[key], sources, calls, results)


def _read_by(analysis: TokenAnalysis, call: fx.Node) -> dict[str, Any]:
    """The arguments of a call that its loop needs, with a `_Read` in place of each node."""
    cut, given = analysis.cuts[call], arguments(call)
    if call.target in FILLS:
        given = {"fill_value": given.get("fill_value", FILLS[call.target])}
    elif rule_for(call.target).einsum is einsums.reshaped or _slices_tokens(analysis, call):
        given = dict([next(iter(given.items()))])
    elif looks_up_own_rows(call):
        given["indices"] = [None, given["indices"][1]]

    def operand(name: str, item: int, value: Any) -> Any:
        return _Read(value, cut.operands.get(OperandKey(name, item))) if isinstance(value, fx.Node) else value

    return {
        name: [operand(name, *each) for each in enumerate(value)]
        if isinstance(value, list)
        else operand(name, 0, value)
        for name, value in given.items()
        if name not in _SIZES
    }


#: The arguments that spell out the shape of a call's result.
_SIZES = ("size", "input_size", "input_sizes")


class _Read(NamedTuple):
    node: fx.Node
    tokens: Tokens | None


def _reads(analysis: TokenAnalysis, call: fx.Node) -> list[_Read]:
    values = _read_by(analysis, call).values()
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, _Read)]


def _slices_tokens(analysis: TokenAnalysis, call: fx.Node) -> bool:
    return call.target in SLICES and sliced_dim(call) in analysis.cuts[call].results[0].dims


def _operands(analysis: TokenAnalysis, calls: Sequence[fx.Node]) -> list[_Read]:
    inside, found = set(calls), dict[_Read, None]()
    for read in (read for call in calls for read in _reads(analysis, call)):
        if maker_of(read.node)[0] not in inside:
            found[read] = None
        elif read.tokens is None or read.tokens != analysis.tokens_of(read.node):
            raise Unchunkable(f"{read.node} is read otherwise than chunk by chunk")
    return list(found)


def _window(analysis: TokenAnalysis, calls: Sequence[fx.Node]) -> Window | None:
    cuts = [analysis.cuts[call] for call in calls]
    windows = {tokens.window for cut in cuts for tokens in (*cut.operands.values(), *cut.results.values())} - {None}
    if len(windows) > 1:
        raise Unchunkable("the tokens are sliced in several ways")
    return next(iter(windows), None)


def _type_of(analysis: TokenAnalysis, result: fx.Node) -> LoopResult:
    tokens, fake = analysis.tokens_of(result), result.meta["val"]
    if not fake.is_contiguous() or fake.device != analysis.product.meta["val"].device:
        raise Unchunkable(f"{result} has a layout or a device of its own")
    return LoopResult(tokens, shape_of(result), fake.dtype if tokens else sum_dtype(fake.dtype))


def _structure(
    analysis: TokenAnalysis, operands: Sequence[_Read], calls: Sequence[fx.Node], results: Sequence[fx.Node]
) -> str:
    """All that a loop's region depends on, as text."""
    places: dict[fx.Node, Any] = {node: place for place, (node, _) in enumerate(operands)}
    lines = [f"{_kind(node)} {tokens}" for node, tokens in operands]
    for call in calls:
        reads = [(places[node], tokens) for node, tokens in _reads(analysis, call)]
        others = fx.map_arg(tuple(_read_by(analysis, call).items()), lambda _: "")
        lines.append(f"{call.target} {reads} {others} {list(map(_kind, tensors_of(call)))} {call.meta['origin'].fused}")
        places |= {tensor: (len(lines), maker_of(tensor)[1]) for tensor in tensors_of(call)}
    return "\n".join([*lines, str([places[result] for result in results])])


def _kind(node: fx.Node) -> Any:
    fake = node.meta["val"]
    return (fake.dtype, fake.device, shape_of(node), fake.stride()) if isinstance(fake, Tensor) else type(fake)


class _Body:
    """The graph for one chunk. Its types are worked out anew, with a symbol for the size of the chunk."""

    def __init__(self, analysis: TokenAnalysis, step: int, operands: Sequence[_Read], has_window: bool) -> None:
        self.analysis, self.graph, symbols = analysis, fx.Graph(), Symbols()
        self.mode, self.device = FakeMode(symbols), analysis.product.meta["val"].device
        self.symbol, self.size = symbols.dimension("chunk", step)
        symbols.seal()
        self.placeholders: list[fx.Node] = []
        self.count = self.placeholder(Role.SIZE, self.size)
        with faking(self.mode):
            flags = torch.empty(self.size, dtype=torch.bool, device=self.device)
        self.outside = self.placeholder(Role.ACTIVATION, flags) if has_window else None
        self.copies = {read: self.placeholder(Role.ACTIVATION, self.fake(*read)) for read in operands}
        #: For each sum over tokens, the op that adds a chunk's term, and its other operands.
        self.terms: dict[fx.Node, tuple[Any, ...]] = {}

    def placeholder(self, role: Role, fake: Any) -> fx.Node:
        name = self.symbol.name if role is Role.SIZE else f"operand_{len(self.placeholders)}"
        with self.graph.inserting_after(self.placeholders[-1]) if self.placeholders else contextlib.nullcontext():
            node = self.graph.placeholder(name)
        node.meta.update(val=fake, value=describe(role, name, fake))
        self.placeholders.append(node)
        return node

    def shape(self, node: fx.Node, tokens: Tokens | None, count: Any) -> list[Any]:
        """The shape of a tensor's chunk."""
        dims = tokens.dims if tokens else ()
        sizes: list[Size] = [1 if dim in dims else size for dim, size in enumerate(shape_of(node))]
        if not all(isinstance(size, int) for size in sizes):
            raise Unchunkable(f"the width of {node} varies")
        return [count if dims and dim == dims[-1] else size for dim, size in enumerate(sizes)]

    def fake(self, node: fx.Node, tokens: Tokens | None, dtype: torch.dtype | None = None) -> Any:
        fake = node.meta["val"]
        if is_number(node) or not isinstance(fake, Tensor):
            return example_of(fake) if isinstance(fake, SYMBOLIC) else fake
        with faking(self.mode):
            return torch.empty(self.shape(node, tokens, self.size), dtype=dtype or fake.dtype, device=fake.device)

    def op(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        try:
            with faking(self.mode):
                return add_node(self.graph, target, *args, like=like, **kwargs)
        except (RuntimeError, PassError) as error:  # an argument spells out the number of tokens, or the op fixes it
            raise Unchunkable(f"{target} does not take a chunk") from error

    def add(self, call: fx.Node) -> None:
        cut = self.analysis.cuts[call]
        given = {name: self.resolve(value) for name, value in _read_by(self.analysis, call).items()}
        if not cut.results:
            self.terms[call] = self.term(call, given)
            return
        copy = self.copy(call, given)
        for tensor in tensors_of(call):
            made = copy if tensor is call else self.op(tensor, tensor.target, copy, tensor.args[1])
            tokens = self.analysis.tokens_of(tensor)
            expected = tuple(map(size_of, self.shape(tensor, tokens, self.size)))
            if tokens is None or (shape_of(made), made.meta["val"].dtype) != (expected, tensor.meta["val"].dtype):
                raise Unchunkable(f"{call.target} treats a chunk otherwise than all tokens")
            self.copies[_Read(tensor, tokens)] = made

    def resolve(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.resolve, value))
        return self.copies[value] if isinstance(value, _Read) else value

    def copy(self, call: fx.Node, given: dict[str, Any]) -> fx.Node:
        """Add a call that keeps tokens apart."""
        cut, first = self.analysis.cuts[call], next(iter(given.values()))
        if _slices_tokens(self.analysis, call):
            (tokens,) = cut.operands.values()
            return first if cut.results[0].window else self.masked(first, tokens, call)
        spelled = [name for name in _SIZES if name in arguments(call)]
        if call.target in FILLS:
            shape, fake = self.shape(call, cut.results[0], self.count), call.meta["val"]
            return self.op(call, aten.full.default, shape, first, dtype=fake.dtype, device=fake.device)
        if rule_for(call.target).einsum is einsums.reshaped:
            shape = self.shape(call, cut.results[0], self.count)
            return self.op(call, aten.reshape.default, first, shape)
        if looks_up_own_rows(call):
            given["indices"][0] = self.op(call, aten.arange.default, self.count, device=self.device)
        given |= {name: self.shape(call, cut.results[0], self.count) for name in spelled}
        declared = [argument.name for argument in schema_of(call.target).arguments]
        args, kwargs = [given[name] for name in declared[: len(call.args)]], {name: given[name] for name in call.kwargs}
        if rule_for(call.target).einsum is einsums.class_loss:  # torch's fake kernels fix the sizes of some
            return self.typed(call, args, kwargs)
        return self.op(call, call.target, *args, **kwargs)

    def typed(self, call: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> fx.Node:
        (tensor,) = tensors_of(call)
        fake = self.fake(tensor, self.analysis.tokens_of(tensor))
        node = self.graph.call_function(call.target, tuple(args), kwargs)  # type: ignore[arg-type]
        node.meta.update(origin=call.meta["origin"], val=fake if tensor is call else (fake, fake.new_empty(())))
        return node

    def masked(self, chunk: fx.Node, tokens: Tokens, like: fx.Node) -> fx.Node:
        """A chunk with zeros outside its window."""
        if tokens.window is None:
            return chunk
        shape = [self.count if dim == tokens.dims[-1] else 1 for dim in range(len(shape_of(chunk)))]
        return self.op(
            like, aten.masked_fill.Scalar, chunk, self.op(like, aten.reshape.default, self.outside, shape), 0
        )

    def term(self, call: fx.Node, given: dict[str, Any]) -> tuple[Any, ...]:
        """Prepare a chunk's term of a sum over tokens."""
        cut = self.analysis.cuts[call]
        operands = [self.masked(given[key.argument], cut.operands[key], call) for key in Signature(call).operands]
        if call.target is aten.mm.default:
            return ADD_PRODUCT, *operands
        if call.target not in SUMS:
            raise Unchunkable(f"{call.target} is no plain sum over tokens")
        dims, dtype = given.get("dim"), sum_dtype(call.meta["val"].dtype)
        return aten.add_.Tensor, self.op(
            call, aten.sum.dim_IntList, *operands, dims, bool(given.get("keepdim")), dtype=dtype
        )

    def region(self, name: str, results: Sequence[fx.Node]) -> Region:
        made = []
        for result in results:
            if result in self.terms:
                total = self.placeholder(Role.PENDING, self.fake(result, None, sum_dtype(result.meta["val"].dtype)))
                target, *operands = self.terms[result]
                made.append(self.graph.call_function(target, (total, *operands)))
                made[-1].meta.update(val=total.meta["val"], origin=result.meta["origin"])
            else:
                made.append(self.copies[_Read(result, self.analysis.tokens_of(result))])
        self.graph.output(tuple(made))
        remove_dead(self.graph)
        values = tuple(describe(Role.ACTIVATION, node.name, node.meta["val"]) for node in made)
        return Region(name, tuple(node.meta["value"] for node in self.placeholders), values, self.graph)
