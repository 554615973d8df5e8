"""Rewrites a softmax over the vocabulary, and its loss, so that only a few numbers for each token travel.

The new ops compute the same whether or not the logits are split. None of forward's reads the whole normalised logits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from ...analysis.einsums import NO_REDUCTION
from ...analysis.tokens import shape_of
from ...ir.aten import add_node, arguments, aten, completed_output
from ...ir.values import Size
from ...torch_compat.graphs import call_node
from ...torch_compat.tracing import faking, mode_of
from ..graph.sums import cast, sum_dtype

#: The `ignore_index` of the losses that are made here. No script gives a label like it.
IGNORED = -(2**31)


def open_losses(graph: fx.Graph, widths: Collection[Size]) -> None:
    """Rewrite each `log_softmax` of a product's result over a dimension of one of these sizes."""
    for softmax in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        shape, dim = shape_of(softmax), arguments(softmax)["dim"]
        if shape and shape[dim] in widths:
            _Softmax(softmax, dim % len(shape)).rewrite()


class _Softmax:
    def __init__(self, softmax: fx.Node, dim: int) -> None:
        self.softmax, self.dim, self.graph = softmax, dim, softmax.graph
        self.logits, self.dtype = softmax.all_input_nodes[0], softmax.meta["val"].dtype
        #: For a gradient that a loss has made, its sum over the vocabulary.
        self.totals: dict[fx.Node, fx.Node] = {}
        with self.graph.inserting_before(softmax):
            if not self.logits.meta["val"].is_contiguous():  # the readers of its results count on their strides
                layout = torch.contiguous_format
                self.logits = add_node(self.graph, aten.clone.default, self.logits, memory_format=layout, like=softmax)
            wide = self.widened(self.logits, softmax)
            self.normaliser = add_node(self.graph, aten.logsumexp.default, wide, [dim], True, like=softmax)

    def widened(self, tensor: fx.Node, like: fx.Node) -> fx.Node:
        if tensor.meta["val"].dtype == sum_dtype(self.dtype):
            return tensor
        return add_node(self.graph, aten._to_copy.default, tensor, dtype=sum_dtype(self.dtype), like=like)

    def normalised(self, like: fx.Node) -> fx.Node:
        return add_node(self.graph, aten.sub.Tensor, self.widened(self.logits, like), self.normaliser, like=like)

    def rewrite(self) -> None:
        for reader, read in sorted(_readers(self.softmax)):
            with self.graph.inserting_before(reader):
                if reader.target is aten._log_softmax_backward_data.default and reader.args[1] is read:
                    reader.replace_all_uses_with(self.backward(reader))
                elif reader.target is aten.nll_loss_forward.default and self.picks(reader, read):
                    self.pick(reader)
                elif reader.target is aten.nll_loss_backward.default and self.picks(reader, read):
                    self.pick_backward(reader)
        with self.graph.inserting_before(self.softmax):
            self.softmax.replace_all_uses_with(cast(self.normalised(self.softmax), self.dtype))

    def picks(self, loss: fx.Node, read: fx.Node) -> bool:
        given = arguments(loss)
        is_plain = given["weight"] is None and given["target"].meta["val"].dtype is torch.int64
        return is_plain and given["self"] is read and self.dim == 1 and self.logits.meta["val"].dtype == self.dtype

    def narrowed(self, loss: fx.Node, scores: fx.Node) -> None:
        """Make a loss or its backward read one score for each token, which is that of its target."""
        add, given = functools.partial(add_node, self.graph, like=loss), arguments(loss)
        targets = add(aten.mul.Tensor, add(aten.eq.Scalar, given["target"], given["ignore_index"]), IGNORED)
        loss.args, loss.kwargs = (
            tuple((given | {"self": scores, "target": targets, "ignore_index": IGNORED}).values()),
            {},
        )

    def pick(self, loss: fx.Node) -> None:
        add, given = functools.partial(add_node, self.graph, like=loss), arguments(loss)
        with faking(mode_of(self.logits.meta["val"])):
            fakes = self.logits.meta["val"].new_empty(given["target"].meta["val"].shape), loss.meta["val"][1]
        operands = self.logits, given["target"], None, NO_REDUCTION, given["ignore_index"]
        both = self.typed(aten.nll_loss_forward.default, operands, fakes, loss)
        negated = add(aten.unsqueeze.default, self.typed(operator.getitem, (both, 0), fakes[0], loss), 1)
        self.narrowed(loss, cast(add(aten.neg.default, add(aten.add.Tensor, negated, self.normaliser)), self.dtype))

    def pick_backward(self, loss: fx.Node) -> None:
        add, given = functools.partial(add_node, self.graph, like=loss), arguments(loss)
        scores = add(aten._to_copy.default, self.normaliser, dtype=self.dtype)  # only their type is read
        total = self.typed(loss.target, loss.args, scores.meta["val"], loss)
        total.kwargs = loss.kwargs
        with self.graph.inserting_before(total):
            self.narrowed(total, scores)
        each = add(aten.neg.default, add(aten.select.int, total, 1, 0))
        loss.args = each, self.logits, given["target"], None, NO_REDUCTION, given["ignore_index"], given["total_weight"]
        loss.kwargs, self.totals[loss] = {}, total

    def backward(self, call: fx.Node) -> fx.Node:
        add, gradient = functools.partial(add_node, self.graph, like=call), call.all_input_nodes[0]
        total = self.totals.get(gradient) or add(aten.sum.dim_IntList, self.widened(gradient, call), [self.dim], True)
        spread = add(aten.mul.Tensor, add(aten.exp.default, self.normalised(call)), add(aten.neg.default, total))
        return cast(add(aten.add.Tensor, spread, gradient), call.meta["val"].dtype)

    def typed(self, target: Any, args: tuple[Any, ...], fake: Any, like: fx.Node) -> fx.Node:
        """Add an op whose type is known. The fake kernels of losses would fix symbolic sizes."""
        node = call_node(self.graph, target, args)
        node.meta.update(val=fake, origin=like.meta["origin"])
        return node


def _readers(tensor: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yield each call that reads a tensor or an alias of it, with that alias."""
    for user in tensor.users:
        if user.target in (aten.alias.default, aten.detach.default) and completed_output(user) is None:
            yield from _readers(user)
        elif user.op != "output":
            yield user, tensor
