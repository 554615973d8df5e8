"""The captured graph of ATen ops, and what passes ask about its nodes.

The graph is functional. The exceptions are a `copy_` into a buffer, and batch norm's running statistics.
"""

from __future__ import annotations

import contextlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from ..torch_compat.operators import schema_of
from ..torch_compat.tensors import pytree
from ..torch_compat.tracing import faking, is_fake, mode_of
from .deals import Deal
from .values import Key, Role, Size, Sizes, Value, evaluate, size_of

aten = torch.ops.aten

_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)


@torch.library.custom_op("autopar::opaque", mutates_args=())
def _opaque(operands: list[Tensor], like: list[Tensor], index: int) -> list[Tensor]:
    raise NotImplementedError("autopar::opaque only marks the place of Trace.opaque[index] in a graph")


_opaque.register_fake(lambda operands, like, index: [torch.empty_like(tensor) for tensor in like])
OPAQUE = torch.ops.autopar.opaque.default


@dataclass(frozen=True)
class Origin:
    """Where a node came from. A backward node has the origin of the forward code that it differentiates."""

    path: str  # the module that was running
    block: int  # counts the layers, in the order in which they ran
    label: str  # the name of the block's layer
    checkpoint: int | None = None  # counts the model's own calls of `torch.utils.checkpoint`
    backward: bool = False
    part: tuple[int, str] = (0, "")  # the latest of the layer's own modules to have started: a count, and its path
    completes: int | None = None  # on an `alias` of the complete gradient of this output
    fused: bool = False  # the script has given its module to `torch.compile`
    routed: bool = False  # it runs at the experts, on whichever ranks' tokens have come there


@dataclass(frozen=True)
class Dimension:
    """The dimension of an input that a symbol stands for. For an integer argument, `input` and `dim` are -1."""

    name: str
    input: int
    dim: int
    example: int


@dataclass(frozen=True)
class Derived(Dimension, ABC):
    """A symbol that a pass has added, whose size follows from the call's."""

    @abstractmethod
    def at(self, sizes: Sizes, member: int | None) -> int:
        """Return its value for a call with these sizes."""


@dataclass(frozen=True)
class ExpertLoad(Derived):
    """A symbol for a number of rows that depends on the routing. Only the cost model gives it a value."""

    tokens: Size = 0  # of a batch
    even: float = 0  # for each of those, if all experts are picked as often
    most: float = 0  # and in the worst case

    def at(self, sizes: Sizes, member: int | None) -> int:
        return math.ceil(self.even * evaluate(self.tokens, sizes))


@dataclass(frozen=True)
class Share(Derived):
    """A symbol for what the members of a context group differ in: their numbers of a deal's positions, or their index.

    So all have one plan. Its `example` is the most that any of them has.
    """

    deal: Deal | None = None

    def at(self, sizes: Sizes, member: int | None) -> int:
        """Return its value for a member, or else the largest."""
        if self.deal is None:
            return member or 0
        deal = evaluated(self.deal, sizes)
        return max(map(deal.held_by, range(deal.members) if member is None else [member]))


def evaluated(deal: Deal, sizes: Sizes) -> Deal:
    """Return a deal with numbers for its sizes."""
    return Deal(**{name: evaluate(size, sizes) for name, size in vars(deal).items()})


@dataclass(frozen=True)
class OpaqueLayer:
    """A layer inside an opaque module: its own weights, and in backward the positions of their gradients."""

    path: str
    weights: tuple[str, ...]
    gradients: frozenset[int]


class Chunked(NamedTuple):
    """A product that runs in chunks: its module, the width of its result, and the tokens in a chunk."""

    path: str
    width: int
    step: int


class Recomputed(NamedTuple):
    """The bytes of activations that backward computes again by choice of the cost model, and the most that it could."""

    nbytes: int
    most: int


@dataclass
class Trace:
    """Forward and backward in one graph.

    A placeholder's `meta["value"]` is its `Value`. Every other node has a fake result in `meta["val"]` and an `Origin`
    in `meta["origin"]`. The output is a dict by `Key`.
    """

    graph: fx.Graph
    symbols: dict[sympy.Symbol, Dimension] = field(default_factory=dict)
    opaque: list[Callable[..., Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # which modules are opaque, and why
    fields: list[tuple[str, ...]] = field(default_factory=list)  # the names of each output
    #: If a pipeline may split the batch: the symbol for its rows. Once it is split, these are a microbatch's rows;
    #: `whole_rows` are the batch's, and the outputs in `summed` add up over microbatches.
    rows: sympy.Symbol | None = None
    whole_rows: sympy.Symbol | None = None
    summed: frozenset[str] = frozenset()
    #: The blocks whose backward may run traced code of the model's own: a custom function's, or a hook.
    custom_blocks: frozenset[int] = frozenset()
    linear: bool = True  # a pipeline may scale the gradients instead of the tangent, if its opaque modules allow it
    withheld: frozenset[int] = frozenset()  # the outputs that this call does not return; they have no tangent
    rewrites: list[str] = field(default_factory=list)  # what tracing recorded otherwise than the model runs it
    #: For some of `opaque`, by index, the module's layers in the order in which they are expected to run.
    opaque_layers: dict[int, list[OpaqueLayer]] = field(default_factory=dict)
    is_layer: bool = False  # of eager code, which goes on between this trace's forward and its backward
    wide_tangents: bool = False  # the script has been seen to give a gradient to a wide output, such as the logits
    chunked: tuple[Chunked, ...] = ()
    unchunked: tuple[str, ...] = ()  # which very wide products stay whole, and why
    shortcuts: frozenset[int] = frozenset()  # the outputs for whose gradient backward takes a slow way
    #: The weights that must keep their values until backward: it recomputes from them, or forward did its work.
    reread: frozenset[str] = frozenset()
    recomputed: Recomputed | None = None
    #: The outputs whose complete gradient no rank holds, so that a hook cannot be given it.
    unobservable: frozenset[int] = frozenset()
    #: The lengths of the sequences that a context group deals out, and by module, what must travel there and why.
    lengths: frozenset[Size] = frozenset()
    mixing: tuple[tuple[str, str], ...] = ()
    #: By module, how tokens reach its experts, or why they do not.
    routes: tuple[tuple[str, str], ...] = ()

    @property
    def operands(self) -> list[Value]:
        return [node.meta["value"] for node in self.graph.find_nodes(op="placeholder")]

    @property
    def trains(self) -> bool:
        return any(value.role is Role.TANGENT for value in self.operands)

    @property
    def custom_backward(self) -> bool:
        return bool(self.custom_blocks)

    def field_name(self, output: int) -> str:
        return self.fields[output][0] if self.fields[output] else str(output)

    @property
    def row_counts(self) -> set[sympy.Symbol]:
        """`rows`, and the symbols that tracing found equal to it."""
        sizes = [node for node in self.graph.find_nodes(op="placeholder") if node.meta["value"].role is Role.SIZE]
        names = {node.meta["value"].name for node in sizes if size_of(node.meta["val"]) == self.rows}
        return {symbol for symbol in self.symbols if symbol.name in names}

    @property
    def results(self) -> dict[Key, fx.Node]:
        return results_of(self.graph)

    def output(self, index: int) -> fx.Node:
        return self.results[Key(Role.OUTPUT, str(index))]

    @property
    def example_sizes(self) -> dict[sympy.Symbol, int]:
        return {symbol: dimension.example for symbol, dimension in self.symbols.items()}

    def with_shares(self, sizes: Sizes, member: int | None = None) -> dict[sympy.Symbol, int]:
        """Return a call's sizes with those of a member of the context group, or else with all that costs need."""
        kind = Derived if member is None else Share
        return {**sizes, **{s: each.at(sizes, member) for s, each in self.symbols.items() if isinstance(each, kind)}}


def results_of(graph: fx.Graph) -> dict[Key, fx.Node]:
    results: Any = graph.output_node().args[0]
    return dict(results)


def set_results(graph: fx.Graph, results: dict[Key, fx.Node]) -> None:
    graph.output_node().args = (results,)  # type: ignore[assignment]


def last_node(graph: fx.Graph) -> fx.Node:
    node: fx.Node = next(iter(reversed(graph.nodes)))
    return node


def nodes_after(node: fx.Node) -> list[fx.Node]:
    found = []
    while (node := node.next).op != "root":
        found.append(node)
    return found


def origin_of(node: fx.Node) -> Origin:
    origin: Origin = node.meta["origin"]
    return origin


def is_fused(node: fx.Node) -> bool:
    """Whether a node comes from code that the script has given to `torch.compile`."""
    origin: Origin | None = node.meta.get("origin")
    return origin is not None and origin.fused


def completed_output(node: fx.Node) -> int | None:
    """The output whose complete gradient this node marks, if it is such a mark."""
    origin: Origin | None = node.meta.get("origin")
    return origin.completes if origin and node.target is aten.alias.default else None


def is_number(node: fx.Node) -> bool:
    """Whether this is a size, or arithmetic on sizes. A number among a kernel's results is not."""
    if node.target is operator.getitem:
        return False
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one views, if it has none of its own."""
    source: Any = node.args[0] if node.args else None
    if not isinstance(source, fx.Node):  # such as the conjugate of a Python number
        return None
    if node.target is operator.getitem:
        return source if viewed(source) else None
    return source if getattr(node.target, "is_view", False) or node.target in _UNDECLARED_VIEWS else None


def owner(node: fx.Node) -> fx.Node:
    """The node that made this one's memory."""
    while source := viewed(node):
        node = source
    return node


def addresses_storage(node: fx.Node) -> bool:
    """Whether the op counts from the start of its operand's storage, and not from the operand's first element."""
    strided = node.target in (aten.as_strided.default, aten.as_strided_scatter.default)
    return strided and arguments(node)["storage_offset"] is not None


def updates_statistics(node: fx.Node) -> bool:
    """Whether this is a batch norm that writes its running statistics, which its schema does not declare."""
    return node.target in _BATCH_NORMS and bool(node.args[5]) and node.args[3] is not None


def is_mutation(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    return schema is not None and schema.is_mutable


def is_random(node: fx.Node) -> bool:
    """Whether an op draws from a generator. Attention's backward does not: it is given forward's seed."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return bool(given.get("dropout_p", True)) and "philox_seed" not in given


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    declared = schema_of(node.target).arguments
    given = dict(zip((argument.name for argument in declared), node.args)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


def passed_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments that an ATen call was given, by name."""
    given = arguments(node)
    return {
        name: value
        for place, (name, value) in enumerate(given.items())
        if place < len(node.args) or name in node.kwargs
    }


def written(node: fx.Node) -> list[fx.Node]:
    """The nodes whose memory this one writes."""
    targets: list[fx.Node] = []
    if updates_statistics(node):
        fx.map_arg(node.args[3:5], targets.append)
    elif is_mutation(node):
        values = arguments(node)
        for argument in schema_of(node.target).arguments:
            if argument.alias_info and argument.alias_info.is_write:
                fx.map_arg(values[argument.name], targets.append)
    return targets


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run even if nothing reads it."""
    if node.op != "call_function":
        return node.op != "get_attr"
    checks = schema_of(node.target) is not None and not schema_of(node.target).returns
    draws = is_random(node) or getattr(node.target, "__name__", "") == "run_and_save_rng_state"
    return node.target is OPAQUE or checks or bool(written(node)) or draws


def remove_dead(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """These nodes and all that they are computed from."""
    found, todo = set(), list(nodes)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += node.all_input_nodes
    return found


def carrying_gradient(graph: fx.Graph) -> set[fx.Node]:
    """A trace's tangents, and the nodes that they flow into. Eager code may have tangents of its own."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_tangent = node.op == "placeholder" and node.meta["value"].role is Role.TANGENT
        opaque = node.target is OPAQUE and origin_of(node).backward
        if is_tangent or opaque or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def add_node(graph: fx.Graph, target: Callable[..., Any], *args: Any, like: fx.Node, **kwargs: Any) -> fx.Node:
    """Add an op at the graph's insertion point, with the origin of `like`, and work out its fake result."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    fakes = [fake for fake in pytree.tree_leaves((fake_args, fake_kwargs)) if is_fake(fake)]
    with torch.no_grad(), faking(mode_of(fakes[0])) if fakes else contextlib.nullcontext():
        node.meta.update(val=target(*fake_args, **fake_kwargs), origin=like.meta.get("origin"))
    return node
