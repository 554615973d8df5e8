"""Context parallelism: rewrites a trace to what each member of a context group runs on its positions."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from torch import fx

from ...analysis.factors import OperandKey
from ...analysis.sequence.placements import SequencePlacements
from ...analysis.splitting.calls import SplitCall
from ...analysis.tokens import CLASS_LOSSES, MEANS, Unchunkable, is_plain_loss, shape_of
from ...errors import StrategyError
from ...ir import Plan
from ...ir.aten import arguments, aten, origin_of, remove_dead
from ...ir.deals import Deal, Dealt
from ...ir.plan import copy_graph
from ...kernels.attention import ATTENTION, ATTENTION_BACKWARD
from ..graph.reductions import reduce_by_sum
from ..layers.symbols import allow_symbols
from ..registry import register_pass
from .writer import SequenceWriter

_OF_QUERIES = ("gradient", "query", "result", "logsumexp")
_BLANKS = {aten.new_empty.default: aten.new_zeros.default, aten.empty.memory_format: aten.zeros.default}


@register_pass("split_sequence")
def split_sequence(plan: Plan) -> None:
    """Run each op on a member's own positions of the sequence, or give it its operands whole if it mixes them.

    Needs: the trace, with its attention tiled.
    Leaves: one trace for all members of the context group, in which a symbol stands for each size that they differ in.
    It returns whole outputs, and terms of the gradients. A `redistribute` node stands wherever a tensor must travel,
    but for attention's operands.
    """
    if plan.mesh.context == 1 or plan.trace is None:
        return
    graph, members = copy_graph(plan.trace.graph), plan.mesh.context
    _skip_empty_caches(graph)
    _fill_blanks(graph)
    _as_sums([node for node in graph.nodes if node.target in CLASS_LOSSES or is_plain_loss(node)])
    placements = _placements(graph, members)
    if means := [call for call in placements.mixing() if call.target in MEANS]:
        _as_sums(means)
        placements = _placements(graph, members)
    if not placements.has_sequence:
        cause = "".join(f"{note} " for note in plan.trace.notes[:1])
        raise StrategyError(
            f"context={members} finds no sequence. {cause}The model's graph has no attention, no embedding of "
            f"[rows, length] tokens and no input of [rows, length, features]. Leave context out."
        )
    allow_symbols(graph)
    writer = SequenceWriter(replace(plan.trace, graph=graph), placements, members, averages=not plan.staging)
    plan.trace = replace(
        plan.trace,
        graph=writer.write(),
        symbols=writer.builder.symbols,
        unobservable=frozenset(writer.unobservable),
        lengths=frozenset(held.cut.length for held in placements.held.values() if isinstance(held, Dealt)),
        mixing=_notes(placements),
    )


def _skip_empty_caches(graph: fx.Graph) -> None:
    """Replace by a copy what joins a tensor to nothing, as a new cache of keys does."""
    for join in graph.find_nodes(op="call_function", target=aten.cat.default):
        filled = [tensor for tensor in arguments(join)["tensors"] if 0 not in shape_of(tensor)]
        if len(filled) == 1 and filled[0].meta["val"].dtype == join.meta["val"].dtype:
            join.target, join.args, join.kwargs = aten.clone.default, (filled[0],), {}


def _fill_blanks(graph: fx.Graph) -> None:
    """Fill with zeros what a model makes empty and then writes slice by slice, so that a member can make its part."""
    for blank, filled in _BLANKS.items():
        for call in graph.find_nodes(op="call_function", target=blank):
            if call.meta["val"].is_contiguous():
                call.target, call.kwargs = filled, {k: v for k, v in call.kwargs.items() if k != "memory_format"}


def _as_sums(calls: list[fx.Node]) -> None:
    for call in calls:
        with contextlib.suppress(Unchunkable):
            reduce_by_sum(call)


def _placements(graph: fx.Graph, members: int) -> SequencePlacements:
    remove_dead(graph)
    calls = [node for node in graph.nodes if node.target in (ATTENTION, ATTENTION_BACKWARD)]
    seeds = {seed: SplitCall({}, {}) for call in calls if (seed := arguments(call)["seed"])}  # each member has its own
    return SequencePlacements(graph, members, seeds | {call: _by_position(call, members) for call in calls})


def _by_position(attention: fx.Node, members: int) -> SplitCall:
    given = arguments(attention)
    queries, keys = (Dealt(2, Deal.of(shape_of(given[name])[2], members)) for name in ("query", "key"))
    held = {name: queries for name in _OF_QUERIES if name in given} | {"key": keys, "value": keys}
    results = (queries, queries) if attention.target is ATTENTION else (queries, keys, keys)
    return SplitCall({OperandKey(name): each for name, each in held.items()}, dict(enumerate(results)))


def _notes(placements: SequencePlacements) -> tuple[tuple[str, str], ...]:
    """For each module with a call that mixes positions, the first such."""
    notes: dict[str, str] = {}
    for call, reason in placements.mixing().items():
        notes.setdefault(origin_of(call).path or "model", f"gets operands whole, since {reason}")
    return tuple(notes.items())
