"""Places the calls that lie between split products: norms, residuals, masks and whatever could not be split.

If each member has its own batch, its owner runs them. Of a shared batch, each member takes a run of the tokens where
the calls allow it, and otherwise all members run them whole.
"""

from __future__ import annotations

import contextlib
import operator

from torch import Tensor, fx

from ...ir.aten import OPAQUE, has_effect, is_number, is_random, origin_of, owner, viewed, written
from ...ir.cuts import SplitTokens
from ...ir.loops import Tokens
from ...ir.members import CALLERS
from ...ir.placement import Partial
from ...ir.redistribution import OWNER
from ...ir.routing import FROM_EXPERTS, ROUTING
from ..factors import OperandKey
from ..rules import factors_of, is_foreign
from ..tokens import Unchunkable, locate_tokens, maker_of, shape_of, tensors_of
from .calls import Held, SplitCall, operands_read
from .placements import GraphPlacements, adds_alike, is_linear_in_terms, on_terms

#: These read their operand's memory, as the trace laid it out.
_BY_STRIDES = ("as_strided", "as_strided_scatter", "as_strided_copy")
_TOKENS = SplitTokens((0,))


def place_with_owners(graph: fx.Graph, placements: GraphPlacements) -> None:
    """Give to a batch's owner every call that is not split, unless any member can make its result from the weights."""
    for node in graph.nodes:
        if node.op == "placeholder":
            if node.meta["value"].role in CALLERS:
                placements.held[node] = OWNER
        elif node.target in ROUTING:
            placements.note(node, by_token(node, _TOKENS))
        elif _is_unplaced(node, placements):
            reads_the_batch = not placements.held.keys().isdisjoint(node.all_input_nodes)
            if reads_the_batch or has_effect(node) or _may_draw(node):
                found = SplitCall(dict.fromkeys(operands_read(node), OWNER), dict.fromkeys(_positions(node), OWNER))
                placements.note(node, found)


def place_by_tokens(graph: fx.Graph, placements: GraphPlacements) -> None:
    """Share out the tokens of each partial sum, and follow them as far as the calls keep tokens apart.

    Each member draws its own random numbers. Where a call that draws runs whole, the first member's result counts.
    """
    strided = read_by_strides(graph)
    totals: set[fx.Node] = set()  # the partial sums over tokens
    for call in graph.nodes:
        if call.target in ROUTING:
            placements.note(call, by_token(call, _TOKENS))
        if not _is_unplaced(call, placements):
            continue
        operands = operands_read(call)
        terms = [operand for operand in operands.values() if placements.is_partial(operand)]
        if terms and is_linear_in_terms(call) and _waits_for_the_reduction(call, terms, totals, placements):
            found: SplitCall | None = on_terms(call)
        else:
            found = None if call in strided else _by_tokens(call, operands, totals, placements)
        found = found or by_first_member(call)
        placements.note(call, found)
        totals.update(tensor for tensor in tensors_of(call) if found and placements.is_partial(tensor))


def by_token(routing: fx.Node, held: Held) -> SplitCall:
    """The way to run one of the ops of routing, if each member has some of the tokens."""
    operands = {key: held for key in operands_read(routing) if key.argument != "rows"}
    return SplitCall(operands, {0: held} if routing.target is FROM_EXPERTS else {})


def by_first_member(call: fx.Node) -> SplitCall | None:
    """The way to run a call on whole tensors, if the members might get different results."""
    has_context = call.target is OPAQUE and not origin_of(call).backward  # which only this rank can read
    return SplitCall({}, dict.fromkeys(_positions(call)[has_context:], OWNER)) if _may_draw(call) else None


def _is_unplaced(node: fx.Node, placements: GraphPlacements) -> bool:
    is_call = node.op == "call_function" and node.target is not operator.getitem
    return is_call and not (is_number(node) or origin_of(node).routed) and node not in placements.calls


def _may_draw(call: fx.Node) -> bool:
    is_own = getattr(call.target, "namespace", None) == "autopar" and call.target is not OPAQUE
    return is_random(call) or (is_foreign(call.target) and not is_own)


def _positions(call: fx.Node) -> range:
    fake = call.meta["val"]
    return range(len(fake) if isinstance(fake, list | tuple) else 1)


def _waits_for_the_reduction(
    call: fx.Node, terms: list[fx.Node], totals: set[fx.Node], placements: GraphPlacements
) -> bool:
    """Whether a call may well lead to a weight's gradient, whose terms are added up as it is reduced."""
    whole_or_terms = all(placements.held.get(source, Partial()) == Partial() for source in call.all_input_nodes)
    return not totals.isdisjoint(terms) and (whole_or_terms or not adds_alike(call))


def read_by_strides(graph: fx.Graph) -> set[fx.Node]:
    """The views between some memory and a call that depends on its layout."""
    views: set[fx.Node] = set()
    for node in graph.nodes:
        if getattr(node.target, "__name__", "").partition(".")[0] in _BY_STRIDES:
            view = node.all_input_nodes[0]
            while view is not owner(view):
                views.add(view)
                view = viewed(view) or view
    return views


def _by_tokens(
    call: fx.Node, operands: dict[OperandKey, fx.Node], totals: set[fx.Node], placements: GraphPlacements
) -> SplitCall | None:
    if getattr(call.target, "namespace", None) != "aten" or written(call):
        return None
    held = {key: placements.held.get(operand) for key, operand in operands.items()}
    starts = [(key, each.dims) for key, each in held.items() if isinstance(each, SplitTokens)]
    for key, operand in operands.items():
        if (held[key] == Partial() and operand not in totals) or is_random(call):
            starts.append((key, tuple(dim for dim, size in enumerate(shape_of(operand)[:-1]) if size != 1)))
    for key, dims in starts:
        with contextlib.suppress(Unchunkable):
            return _following(call, key, Tokens(dims))
    return None


def _following(call: fx.Node, key: OperandKey, tokens: Tokens) -> SplitCall:
    """Work out how a call's tensors are held, if each member has some of an operand's tokens."""
    if not tokens.dims or (factors := factors_of(call)) is None:
        raise Unchunkable(f"{call.target} has no tokens to share out")
    cut = locate_tokens(call, factors, key, tokens)
    followed = {factor for dim in tokens.dims for factor in factors.operands[key][dim]}
    if factors.divisor is not None or not followed.isdisjoint(factors.averaged):
        raise Unchunkable(f"{call.target} divides by the number of tokens")
    found = SplitCall({key: SplitTokens(each.dims) for key, each in cut.operands.items()}, {})
    for tensor in tensors_of(call):
        if (position := maker_of(tensor)[1]) in cut.results:
            found.results[position] = SplitTokens(cut.results[position].dims)
        elif factors.results[position] is not None and isinstance(tensor.meta["val"], Tensor):
            found.results[position] = Partial()
        else:
            raise Unchunkable(f"{call.target} has a result that cannot be put together from parts")
    return found
