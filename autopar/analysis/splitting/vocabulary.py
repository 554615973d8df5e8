"""Splits an embedding and a head by vocabulary, and says how the ops that index that dimension then run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import fx

from ...ir.aten import arguments, aten
from ...ir.cuts import Cut, Segment, Split
from ...ir.placement import Partial
from ...ir.values import Role, Size
from ..einsums import NO_REDUCTION
from ..factors import OperandKey
from ..tokens import shape_of
from .calls import SplitCall

#: These pick each token's target from the vocabulary, and put its gradient back.
PICKS = (aten.nll_loss_forward.default, aten.nll_loss_backward.default)
_SELF, _WEIGHT = OperandKey("self"), OperandKey("weight")


def vocabulary_tables(graph: fx.Graph, members: int) -> dict[fx.Node, Split]:
    """Return the splits of the embeddings that have most rows, if those are more than their width.

    A smaller table, such as that of positions, would not pay for the sum of its results.
    """
    lookups = graph.find_nodes(op="call_function", target=aten.embedding.default)
    tables = [table for lookup in lookups if _is_weight(table := lookup.args[0])]
    rows = max((shape_of(table)[0] for table in tables), default=0)
    return {
        table: Split(0, in_runs(rows, members))
        for table in tables
        if shape_of(table)[0] == rows and rows > shape_of(table)[1] and rows >= members
    }


def vocabularies(graph: fx.Graph, tables: Iterable[fx.Node]) -> set[Size]:
    """Return the numbers of rows in these tables, and of the classes over which the graph takes a log-softmax."""
    softmaxes = graph.find_nodes(op="call_function", target=aten._log_softmax.default)
    classes = {shape[arguments(softmax)["dim"]] for softmax in softmaxes if (shape := shape_of(softmax))}
    return {size for size in classes if isinstance(size, int)} | {shape_of(table)[0] for table in tables}


def in_runs(size: int, members: int) -> Cut:
    """Return the cut that gives each member one run of a vocabulary."""
    return Cut.of([Segment(1, size, 1)], members)


def _is_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and node.meta["value"].role is Role.WEIGHT


def follow_vocabulary(call: fx.Node, splits: Mapping[OperandKey, Split]) -> SplitCall | None:
    """Return how a call's tensors are held, if it looks up or normalises along a dimension that is split in runs."""
    (key, split), *others = splits.items()
    if others or not _has_one_run(split.cut):
        return None
    if call.target is aten.embedding.default and (key, split.dim) == (_WEIGHT, 0):
        return SplitCall({key: split}, {0: Partial()})
    if call.target is aten.logsumexp.default:
        dims = [dim % len(shape_of(call.all_input_nodes[0])) for dim in arguments(call)["dim"]]
        return SplitCall({key: split}, {}) if dims == [split.dim] else None
    if call.target in PICKS and (key, split.dim) == (_SELF, 1) and arguments(call)["weight"] is None:
        result = Partial() if call.target is aten.nll_loss_forward.default else split
        return SplitCall({key: split}, {0: result}) if arguments(call)["reduction"] == NO_REDUCTION else None
    return None


def _has_one_run(cut: Cut) -> bool:
    return isinstance(cut.size, int) and len(list(cut.runs(0))) == 1
