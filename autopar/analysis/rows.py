"""Proves that a forward graph treats the rows of its batch apart, up to sums over them.

The number of rows is a symbol. The rows of an op's operands must all lie in one of its factors, which it lets through
or sums over. Only ops on the rows' own numbers, and the arithmetic on sums, need more than the table of rules.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ..ir import Role
from ..ir.aten import OPAQUE, arguments, aten, is_number, is_random, origin_of, results_of, written
from ..ir.routing import FROM_EXPERTS, ROUTING, TO_EXPERTS
from ..ir.values import Key, Size, size_of
from ..torch_compat.operators import schema_of
from ..torch_compat.symbols import expression_of
from ..torch_compat.tensors import pytree
from .einsums import ratio
from .factors import Factor, Factors, OperandKey, Signature
from .rules import factors_of, reads_only_type, rule_for


@dataclass(frozen=True)
class Replicated:
    """A value that is the same for every microbatch."""


@dataclass(frozen=True)
class Rows:
    """A tensor in which each entry depends on one row.

    Along `dim`, a run of `inner` entries belongs to one row, and the next run to the next. If `inner` is None, all
    rows are alike.
    """

    dim: int
    inner: Any
    counts: bool = False  # it holds the rows' own numbers, as `arange(rows)` does


@dataclass(frozen=True)
class Sum:
    """A value whose sum over the microbatches is the whole batch's."""


@dataclass(frozen=True)
class Mixed:
    """It depends on several rows, in a way that microbatches cannot reproduce."""

    culprit: fx.Node


@dataclass(frozen=True)
class AtExperts:
    """A tensor with a row for each token that has come to an expert. Each depends on one row of the batch."""


Form = Replicated | Rows | Sum | Mixed | AtExperts


def op_name(node: fx.Node) -> str:
    return getattr(node.target, "overloadpacket").__name__ if getattr(node.target, "namespace", "") == "aten" else ""  # noqa: B009


def from_inputs_alone(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that any stage can compute: they read no weight and no buffer that changes, and draw nothing."""
    changing = {target for node in graph.nodes for target in written(node)}
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            pure = node.meta["value"].role in (Role.INPUT, Role.SIZE, Role.CONSTANT, Role.STATE)
        else:
            known = op_name(node) or rule_for(node.target).pure or node.target is operator.getitem or is_number(node)
            pure = bool(known) and not is_random(node) and not written(node) and found.issuperset(node.all_input_nodes)
        if pure and node not in changing:
            found.add(node)
    return found


class RowAnalysis:
    """Gives each forward node its form."""

    def __init__(self, graph: fx.Graph, rows: sympy.Symbol) -> None:
        self.rows, self.local = rows, from_inputs_alone(graph)
        self.forms: dict[fx.Node, Any] = {}
        #: Values that mix rows but come from the inputs alone. Computed on the whole batch, they are constants.
        self.whole: dict[fx.Node, None] = {}
        self.learned: set[fx.Node] = set()  # what depends on a trainable weight
        trained = {Key(Role.WEIGHT, key.name) for key in results_of(graph) if key.role is Role.GRADIENT}
        for node in graph.nodes:
            if node.op == "placeholder":
                self.learned.update([node] if node.meta["value"].key in trained else [])
                self.forms[node] = self._along(node, node.meta["val"], 1) if self.dims(node) else Replicated()
            elif node.op == "call_function" and self.covers(node):
                self.learned.update([] if self.learned.isdisjoint(node.all_input_nodes) else [node])
                self.forms[node] = self._form(node)

    def covers(self, node: fx.Node) -> bool:
        return not origin_of(node).backward

    def counts_rows(self, number: Any) -> bool:
        fake = number.meta["val"] if isinstance(number, fx.Node) else number
        return isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool) and expression_of(fake).has(self.rows)

    def dims(self, tensor: Any) -> list[int]:
        """The dimensions whose size depends on the number of rows."""
        fake = tensor.meta["val"] if isinstance(tensor, fx.Node) else tensor
        return [
            dim for dim, size in enumerate(fake.shape if isinstance(fake, Tensor) else ()) if self.counts_rows(size)
        ]

    def _along(self, node: fx.Node, fake: Any, inner: Any) -> Form:
        """Rows, if exactly one dimension is a multiple of their number."""
        dims = self.dims(fake)
        if len(dims) != 1 or ratio(size_of(fake.shape[dims[0]]), self.rows).has(self.rows):
            return Mixed(node)
        return Rows(dims[0], inner)

    def _form(self, node: fx.Node) -> Any:
        fake, name = node.meta.get("val"), op_name(node)
        if is_number(node):
            return Replicated()
        sources = node.all_input_nodes[name.startswith("new_") :]
        if node.target is operator.getitem:
            found = self.forms[sources[0]]
            index: Any = node.args[1]
            form = found[index] if isinstance(found, list) else found
        elif isinstance(fake, tuple | list):
            return [self._result(node, name, sources, part, index) for index, part in enumerate(fake)]
        else:
            form = self._result(node, name, sources, fake, 0)
        if node in self.local and isinstance(fake, Tensor) and not self.dims(fake) and form != Replicated():
            self.whole[node] = None
            return Replicated()
        return form

    def _result(self, node: fx.Node, name: str, sources: list[fx.Node], fake: Any, index: int) -> Form:
        forms = {source: self.forms[source] for source in sources if self.forms[source] != Replicated()}
        for form in forms.values():
            if isinstance(form, Mixed):
                return form
        if node.target in ROUTING:
            return self._of_routing(node, fake)
        if AtExperts() in forms.values():
            is_gradient = origin_of(node).backward and not any(isinstance(size, torch.SymInt) for size in fake.shape)
            return Sum() if is_gradient else AtExperts()
        if node.target is OPAQUE or (not name and forms):
            return Mixed(node)
        if name.endswith("_like") and not self.dims(fake):
            return Replicated()
        if Sum() in forms.values():
            linear = set(forms.values()) == {Sum()} and self._is_linear(node, name, fake)
            return Sum() if linear and _holds_sums(fake) else Mixed(node)
        if not forms:
            sized = name and self._counting_sizes(node)
            return self._created(node, name, fake) if sized or self.dims(fake) else Replicated()
        if any(form.counts for form in forms.values()) and name != "index":
            keeps_numbers = rule_for(node.target).layout and fake.dtype in (torch.int32, torch.int64)
            if not keeps_numbers:
                return Mixed(node)
        return self._by_special_case(node, name, forms, fake) or self._by_factors(node, forms, fake, index)

    def _of_routing(self, node: fx.Node, fake: Any) -> Form:
        """Tokens keep their rows on the way to the experts and back."""
        forms = [self.forms[source] for source in node.all_input_nodes[: 1 + (node.target is TO_EXPERTS)]]
        if not all(isinstance(form, Rows) and form.dim == 0 and not form.counts for form in forms):
            return Mixed(node)
        common = _common(node, forms)
        if isinstance(common, Mixed) or (node.target is FROM_EXPERTS and forms[0].inner is not None):
            return common
        return AtExperts() if node.target is not FROM_EXPERTS else Mixed(node)

    def _counting_sizes(self, node: fx.Node) -> set[str]:
        """The arguments that take the number of rows as a size or a position, and not as a value."""
        given, found = arguments(node), set()
        for name in given.keys() - value_arguments(node):
            if any(map(self.counts_rows, pytree.tree_leaves(given[name]))):
                found.add(name)
        return found

    def _created(self, node: fx.Node, name: str, fake: Any) -> Form:
        """The form of rows that no operand brought."""
        if reads_only_type(node.target) or name == "expand":
            return Mixed(node) if self._counting_sizes(node) - {"size"} else self._along(node, fake, None)
        form = self._along(node, fake, 1)
        if name == "repeat" and isinstance(form, Rows):
            return replace(form, inner=size_of(fake.shape[form.dim]) / self.rows)
        if name == "arange" and size_of(fake.shape[0]) == self.rows:
            given = arguments(node)
            return Rows(0, 1, True) if (given.get("start", 0), given.get("step", 1)) == (0, 1) else Mixed(node)
        return Mixed(node)

    def _by_special_case(self, node: fx.Node, name: str, forms: dict[fx.Node, Rows], fake: Any) -> Form | None:
        """The form of a result that keeps rows apart for a reason that factors cannot express."""
        first: Any = node.args[0]
        if name == "as_strided":  # how a global pool keeps channels last
            same = arguments(node)["storage_offset"] is None and _steps(first.meta["val"]) == _steps(fake)
            return forms[first] if same else Mixed(node)
        if name == "index_put" and len(indices := arguments(node)["indices"]) == 1:
            mask, values = indices[0].meta["val"], arguments(node)["values"].meta["val"]
            if mask.dtype is torch.bool:  # right if every place that it picks gets the same values
                fills = values.ndim <= fake.ndim - mask.ndim or all(size_of(size) == 1 for size in values.shape)
                return _common(node, forms.values()) if fills and set(forms) == {first, indices[0]} else Mixed(node)
        return None

    def _by_factors(self, node: fx.Node, forms: dict[fx.Node, Rows], fake: Any, index: int) -> Form:
        """Follow the rows from the operands' dimensions to one factor, and from there to a result."""
        factors = factors_of(node)
        if factors is None or (shape := factors.results[index]) is None:
            return Mixed(node)
        operands = {key: forms[operand] for key, operand in Signature(node).operands.items() if operand in forms}
        if op_name(node) == "index":
            factors = _with_own_rows(factors, operands, self.rows)
        sources = {key: factors.operands[key][form.dim] for key, form in operands.items()}
        located = [self._locate(factors, sources[key], form) for key, form in operands.items()]
        holders, inners = {factor for factor, _ in located}, {inner for _, inner in located} - {None}
        if len(holders) != 1 or len(inners) > 1:
            return Mixed(node)
        factor, inner = holders.pop(), next(iter(inners), None)
        if factor is None or factor in factors.whole:
            return Mixed(node)
        for argument in self._counting_sizes(node):
            if not any(factor in dim for dim in factors.size_arguments.get(argument, ())):
                return Mixed(node)

        dim = factors.dim_in(index, factor)
        if dim is None:
            sums = factor in factors.summed and not self.dims(fake) and self._can_sum(node, factors, index)
            return Sum() if sums and _holds_sums(fake) else Mixed(node)
        if self._along(node, fake, None) != Rows(dim, None):
            return Mixed(node)
        counts = op_name(node) != "index" and any(form.counts for form in operands.values())
        if inner is None and all(set(shape[dim]) <= set(source) for source in sources.values()):
            return Rows(dim, None, counts)
        # Rows that were alike have been merged with a dimension along which the values do differ.
        inner = ratio(factors.sizes[factor], self.rows) if inner is None else inner
        return Rows(dim, inner * _minor_size(factors, shape[dim], factor), counts)

    def _locate(self, factors: Factors, dim: Sequence[Factor], form: Rows) -> tuple[Factor | None, Any]:
        """The factor of a dimension in which all its rows lie, if there is one, and their `inner` within it."""
        if len(dim) == 1:
            return dim[0], form.inner
        for factor in dim:
            inner = None if form.inner is None else ratio(form.inner, _minor_size(factors, dim, factor))
            outer = ratio(factors.sizes[factor], self.rows * (inner or 1))
            if sympy.denom(inner or 1) == 1 and sympy.denom(outer) == 1:
                return factor, inner
        return None, None

    def _can_sum(self, node: fx.Node, factors: Factors, index: int) -> bool:
        """Whether `split_batches` can make the microbatches' results add up."""
        if factors.divisor is not None:  # it counts the divisor from the whole batch's targets
            given = arguments(node)
            return index == 0 and self.local.issuperset(filter(None, (given["target"], given["weight"])))
        return factors.addend is None

    def _is_linear(self, node: fx.Node, name: str, fake: Any) -> bool:
        """Whether an op on sums and constants commutes with the sum, once constant terms are shared out."""
        sums = [isinstance(arg, fx.Node) and self.forms[arg] == Sum() for arg in node.args[:2]]
        if self.dims(fake) or not isinstance(fake, Tensor) or node.kwargs.get("rounding_mode"):
            return False
        if name in ("add", "sub", "rsub"):  # backward could not tell a learned term's gradient from the sum's
            exact = all(sums) or fake.is_floating_point() or 0 in node.args[:2]
            return exact and all(is_sum or arg not in self.learned for is_sum, arg in zip(sums, node.args))
        if name in ("mul", "div"):
            return sums == [True, False] or (name == "mul" and sums == [False, True])
        rounds = not fake.is_floating_point() and any(
            isinstance(value := source.meta["val"], Tensor) and value.is_floating_point()
            for source in node.all_input_nodes
        )
        if rounds or node.target is aten.view.dtype:
            return False
        linear = rule_for(node.target).layout or name in ("neg", "sum", "mean", "select", "stack", "cat")
        return linear and all(self.forms[source] == Sum() for source in node.all_input_nodes)


def _holds_sums(fake: Tensor) -> bool:
    """Whether a tensor's type adds up as numbers do. Booleans saturate, and short integers soon wrap around."""
    return fake.is_floating_point() or fake.itemsize >= 4


def _common(node: fx.Node, forms: Collection[Rows]) -> Form:
    """The form that several tensors share. One whose rows are all alike fits any `inner`."""
    dims, inners = {form.dim for form in forms}, {form.inner for form in forms} - {None}
    return Rows(dims.pop(), next(iter(inners), None)) if len(dims) == 1 and len(inners) <= 1 else Mixed(node)


def _minor_size(factors: Factors, dim: Sequence[Factor], factor: Factor) -> Size:
    """How many neighbouring entries of a dimension share one value of this factor."""
    return math.prod(factors.sizes[minor] for minor in dim[dim.index(factor) + 1 :])


def _with_own_rows(factors: Factors, operands: dict[OperandKey, Rows], rows: sympy.Symbol) -> Factors:
    """Give `x[arange(rows), ...]` the factor of its index in place of the dimension that this indexes.

    The rows' numbers are a microbatch's own. They mean nothing in any other dimension, or in a table.
    """
    table, counting = OperandKey("self"), [key for key, form in operands.items() if form.counts]
    if not counting:
        return factors
    if table not in operands or counting != [OperandKey("indices", operands[table].dim)]:
        return replace(factors, whole=frozenset(factors.sizes))
    (index,), dims = counting, list(factors.operands[table])
    (indexed,), (own,) = dims[index.item], factors.operands[index][operands[index].dim]
    if factors.sizes[indexed] == factors.sizes[own] == rows:
        dims[index.item] = (own,)
    return replace(factors, operands={**factors.operands, table: tuple(dims)})


def _steps(fake: Tensor) -> list[Any]:
    """The sizes, and the strides that matter."""
    return [(size_of(size), size_of(size) != 1 and size_of(stride)) for size, stride in zip(fake.shape, fake.stride())]


def value_arguments(node: fx.Node) -> set[str]:
    """The names of the arguments that an op computes with, as opposed to sizes and positions."""
    declared = () if op_name(node) == "arange" else schema_of(node.target).arguments
    return {argument.name for argument in declared if "int" not in str(argument.type)}
