"""Proves that a forward graph treats the rows of its batch apart, up to sums over them.

The number of rows is a symbol. An op is taken to mix rows unless a rule here says that it does not.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ..ir import Role
from ..ir.aten import OPAQUE, arguments, is_number, is_random, origin_of, results_of, written
from ..ir.values import Key, size_of
from ..torch_compat.operators import schema_of
from ..torch_compat.symbols import expression_of


@dataclass(frozen=True)
class Replicated:
    """The same for every microbatch."""


@dataclass(frozen=True)
class Rows:
    """Along `dim` lie runs of `inner` entries, each of which depends on one row. None: all rows are alike."""

    dim: int
    inner: Any
    counts: bool = False  # it holds the rows' own numbers, as `arange(rows)` does


@dataclass(frozen=True)
class Sum:
    """The whole batch's value is the sum of the microbatches'."""


@dataclass(frozen=True)
class Mixed:
    culprit: fx.Node


Form = Replicated | Rows | Sum | Mixed


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOSSES = words(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
COUNTING_LOSSES = words("nll_loss_forward nll_loss2d_forward")
_RESHAPES = words("view _unsafe_view reshape view_copy")
_LAYOUTS = words("t transpose permute unsqueeze squeeze expand repeat alias clone _to_copy")
_FACTORIES = words("zeros ones full empty rand randn randint new_zeros new_ones new_full new_empty")
_ELEMENTWISE = LOSSES | words(
    "copy fill zero stack native_dropout bernoulli uniform normal_functional masked_fill where hardswish hardtanh "
    "log_sigmoid_forward _prelu_kernel floor_divide view_as_real view_as_complex polar mm addmm bmm baddbmm mv"
)
_LINEAR = _RESHAPES | _LAYOUTS | words("neg sum mean select slice stack cat")
#: These work along every dimension but the one that they name.
_CROSSWISE = words("renorm _weight_norm_interface unique_dim unique_dim_consecutive")
#: Prefixes of the ops that take their first dimension for a batch.
BATCHED = (
    *("convolution", "native_group_norm", "max_pool", "avg_pool", "adaptive_", "_adaptive_", "upsample_", "pixel_"),
    *("reflection_pad", "replication_pad", "im2col", "grid_sampler", "nll_loss"),
)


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
            known = op_name(node) or node.target is operator.getitem or is_number(node)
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
        if len(dims) != 1 or (size_of(fake.shape[dims[0]]) / self.rows).has(self.rows):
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
        if node.target is OPAQUE or (not name and forms):
            return Mixed(node)
        if name.endswith("_like") and not self.dims(fake):
            return Replicated()
        if Sum() in forms.values():
            return Sum() if set(forms.values()) == {Sum()} and self._is_linear(node, name, fake) else Mixed(node)
        sized = name and any(map(self.counts_rows, _size_arguments(node)))
        if not forms:
            return self._created(node, name, fake) if sized or self.dims(fake) else Replicated()
        if any(form.counts for form in forms.values()) and name not in (*_LAYOUTS, *_RESHAPES, "slice", "index"):
            return Mixed(node)
        if not self.dims(fake):
            reduces = name in ("sum", "nansum", "mean") or (name in LOSSES | COUNTING_LOSSES and index == 0)
            return Sum() if reduces and self._can_sum(node, name, forms) else Mixed(node)
        result = self._along(node, fake, None)
        if not isinstance(result, Rows):
            return result
        first = next(iter(forms))
        if name in _RESHAPES:
            return self._reshaped(node, first.meta["val"], forms[first], fake, result.dim)
        size, inners = size_of(fake.shape[result.dim]), {form.inner for form in forms.values()} - {None}
        aligned = all(size_of(source.meta["val"].shape[form.dim]) == size for source, form in forms.items())
        if not aligned or len(inners) > 1 or not self._keeps_apart(node, name, forms, bool(sized)):
            return Mixed(node)
        return Rows(result.dim, next(iter(inners), None), name != "index" and forms[first].counts)

    def _created(self, node: fx.Node, name: str, fake: Any) -> Form:
        """Rows that no operand brought."""
        if name in _FACTORIES or name == "expand":
            return self._along(node, fake, None)
        form = self._along(node, fake, 1)
        if name == "repeat" and isinstance(form, Rows):
            return replace(form, inner=size_of(fake.shape[form.dim]) / self.rows)
        if name == "arange" and size_of(fake.shape[0]) == self.rows:
            given = arguments(node)
            return Rows(0, 1, True) if (given.get("start", 0), given.get("step", 1)) == (0, 1) else Mixed(node)
        return Mixed(node)

    def _reshaped(self, node: fx.Node, old: Tensor, form: Rows, new: Tensor, dim: int) -> Form:
        """A row's stride in the flattened tensor does not change, and must fall within the new dimension."""
        if form.inner is None:
            return replace(form, dim=dim)
        before, after = (math.prod(map(size_of, t.shape[d + 1 :])) for t, d in ((old, form.dim), (new, dim)))
        inner = sympy.sympify(form.inner) * before / after
        outer = size_of(new.shape[dim]) / (self.rows * inner)
        whole = all(sympy.denom(factor) == 1 for factor in (inner, outer))
        return replace(form, dim=dim, inner=inner) if whole else Mixed(node)

    def _can_sum(self, node: fx.Node, name: str, forms: dict[fx.Node, Rows]) -> bool:
        if len({form.inner for form in forms.values()} - {None}) > 1:
            return False
        if name in COUNTING_LOSSES:  # the divisor is counted from the targets
            given = arguments(node)
            counted = given["reduction"] != 1 or self.local.issuperset(filter(None, (given["target"], given["weight"])))
            return counted and all(form.dim == 0 for form in forms.values()) and given["target"] in forms
        return True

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
        narrows = name == "_to_copy" and not fake.is_floating_point()
        return name in _LINEAR and not narrows and all(self.forms[source] == Sum() for source in node.all_input_nodes)

    def _keeps_apart(self, node: fx.Node, name: str, forms: dict[fx.Node, Rows], sized: bool) -> bool:
        """For an op whose operands and result have matching rows."""
        given, target = arguments(node), node.target
        first: Any = node.args[0]
        if name == "slice" and first in forms and given["dim"] % first.meta["val"].ndim == forms[first].dim:
            return not given["start"] and given["step"] == 1
        if name == "as_strided":  # how a global pool keeps channels last
            return not given["storage_offset"] and _steps(first.meta["val"]) == _steps(node.meta["val"])
        if sized and name not in ("expand", "native_group_norm"):
            return False
        if name in _LAYOUTS | _ELEMENTWISE or name.endswith("_like") or torch.Tag.pointwise in target.tags:  # type: ignore[union-attr]
            return True
        if name in ("index", "index_put"):
            return self._indexes_own_rows(first, given["indices"], forms)
        if name == "embedding":
            return first not in forms and not given["scale_grad_by_freq"]
        if name.startswith(BATCHED) or ("batch_norm" in name and not given.get("training")):
            return first in forms and all(form.dim == 0 for form in forms.values()) and given.get("weight") not in forms
        if name == "constant_pad_nd":
            place = 2 * (first.meta["val"].ndim - 1 - forms[first].dim)
            return not any(given["pad"][place : place + 2])
        inner = (
            2 if name in ("tril", "triu") or "scaled_dot_product" in name else len(given.get("normalized_shape", ()))
        )
        if inner:
            return all(form.dim < source.meta["val"].ndim - inner for source, form in forms.items())
        dims = given.get("dim", given.get("dims", given.get("dimension")))
        dims = [dims] if isinstance(dims, int) else dims
        if not dims or name in _CROSSWISE:
            return False
        subjects = [source for source in (first if isinstance(first, list | tuple) else [first]) if source in forms]
        if not subjects:  # a table, looked up for each row
            return name == "index_select" or (name == "gather" and forms[given["index"]].dim == dims[0])
        return all(forms[s].dim != dim % s.meta["val"].ndim for s in subjects for dim in dims)

    def _indexes_own_rows(self, tensor: fx.Node, indices: list[Any], forms: dict[fx.Node, Rows]) -> bool:
        """Each row is looked up by its own number or a mask of all rows, or not at all."""
        dim = forms[tensor].dim if tensor in forms else None
        if any(index is not None and index.meta["val"].dtype is torch.bool for index in indices):
            return len(indices) == 1 and set(forms) == {tensor, indices[0]} and forms[indices[0]].dim == dim
        counting = [place for place, index in enumerate(indices) if index in forms and forms[index].counts]
        if dim is None or dim >= len(indices) or indices[dim] is None:
            return not counting
        return counting == [dim]


def _steps(fake: Tensor) -> list[Any]:
    """The sizes, and the strides that matter."""
    return [(size_of(size), size_of(size) != 1 and size_of(stride)) for size, stride in zip(fake.shape, fake.stride())]


def _size_arguments(node: fx.Node) -> list[fx.Node]:
    """The numbers that an op takes as sizes or positions, not as values."""
    found: list[fx.Node] = []
    given = arguments(node)
    for name in given.keys() - value_arguments(node):
        fx.map_arg(given[name], found.append)
    return found


def value_arguments(node: fx.Node) -> set[str]:
    declared = () if op_name(node) == "arange" else schema_of(node.target).arguments
    return {argument.name for argument in declared if "int" not in str(argument.type)}
