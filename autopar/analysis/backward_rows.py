"""Carries the proof about rows on through backward.

torch's own derivatives of a forward that keeps rows apart do so too. This is for a model with a custom function or a
hook, whose backward may do anything.
"""

from __future__ import annotations

from typing import Any

import sympy
from torch import Tensor, fx

from ..ir.aten import arguments, origin_of
from ..ir.values import size_of
from .linearity import is_linear_in, zeros_in
from .rows import BATCHED, COUNTING_LOSSES, LOSSES, Form, Mixed, Replicated, RowAnalysis, Rows, Sum, op_name, words

_ELEMENTWISE = LOSSES | words(
    "native_dropout hardtanh hardswish hardsigmoid leaky_relu elu softplus mish log_sigmoid softshrink hardshrink"
)
#: What forward hands to backward for its own bookkeeping. A loss's total weight becomes the whole batch's.
_BOOKKEEPING = words("total_weight philox_seed philox_offset rng_state unused cum_seq_q cum_seq_k")
#: Their results after the first are the weights' gradients, summed over the batch.
_WITH_WEIGHTS = words("convolution native_layer_norm native_group_norm native_batch_norm _fused_rms_norm")


class JointRowAnalysis(RowAnalysis):
    """Gives backward's nodes their forms too."""

    def __init__(self, graph: fx.Graph, rows: sympy.Symbol) -> None:
        self.zeros = zeros_in(graph)
        super().__init__(graph, rows)

    def covers(self, node: fx.Node) -> bool:
        return True

    def _result(self, node: fx.Node, name: str, sources: list[fx.Node], fake: Any, index: int) -> Form:
        if not origin_of(node).backward or not name:
            return super()._result(node, name, sources, fake, index)
        if not isinstance(fake, Tensor):  # a gradient that was not asked for
            return Replicated()
        given = arguments(node)
        ignored = [given[key] for key in given.keys() & _BOOKKEEPING if self._is_bookkeeping(given[key])]
        sources = [source for source in sources if source not in ignored]
        forms = {source: self.forms[source] for source in sources if self.forms[source] != Replicated()}
        if forms and not self.dims(fake):
            if set(forms.values()) == {Sum()} and is_linear_in(node, forms, self.zeros):
                return Sum()
            rows = all(isinstance(form, Rows) and not form.counts for form in forms.values())
            if rows and self._sums_rows(node, name, forms, index):
                return Sum()
        return super()._result(node, name, sources, fake, index)

    def _is_bookkeeping(self, node: Any) -> bool:
        maker: Any = node.args[0] if isinstance(node, fx.Node) and node.args else None
        if not isinstance(maker, fx.Node) or not isinstance(forms := self.forms[maker], list):
            return False
        name = op_name(maker)
        return (name in COUNTING_LOSSES or "scaled_dot_product" in name) and not isinstance(forms[0], Mixed)

    def _sums_rows(self, node: fx.Node, name: str, forms: dict[fx.Node, Rows], index: int) -> bool:
        """For an op that takes rows, and whose result has none."""
        given, operands = arguments(node), node.args
        lengths = {size_of(source.meta["val"].shape[form.dim]) for source, form in forms.items()}
        if len(lengths) > 1 or len({form.inner for form in forms.values()} - {None}) > 1:
            return False
        if name in ("mm", "bmm", "mv", "dot"):  # the rows are in no dimension of the result, so they were contracted
            return all(operand in forms for operand in operands)
        if name == "embedding_dense_backward":
            return not given["scale_grad_by_freq"] and operands[0] in forms and operands[1] in forms
        if name in ("index_add", "scatter_add") or (name == "index_put" and given["accumulate"]):
            indices = given.get("indices") or [given["index"]]
            return operands[0] in self.zeros and any(each in forms for each in indices)
        weighted = name.removesuffix("_backward") in _WITH_WEIGHTS and name.endswith("_backward")
        return weighted and index > 0 and self._keeps_apart(node, name, forms, False)

    def _keeps_apart(self, node: fx.Node, name: str, forms: dict[fx.Node, Rows], sized: bool) -> bool:
        if not name.endswith("_backward"):
            return super()._keeps_apart(node, name, forms, sized)
        given = arguments(node)
        if name.removesuffix("_backward") in _ELEMENTWISE:
            return True
        if name.startswith(BATCHED) or (name == "native_batch_norm_backward" and not given["train"]):
            return all(form.dim == 0 for form in forms.values()) and given.get("weight") not in forms
        if name in ("slice_backward", "select_backward"):
            fake = node.meta["val"]
            whole = name == "slice_backward" and not given["start"] and given["step"] == 1
            return whole or given["dim"] % fake.ndim not in self.dims(fake)
        return super()._keeps_apart(node, name, forms, sized)
