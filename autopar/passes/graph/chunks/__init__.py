"""Runs wide products, and what reduces them again, in chunks of tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import sympy
from torch import fx

from ....analysis.rules import rule_for
from ....analysis.tokens import PRODUCTS, TokenAnalysis, Unchunkable, shape_of, tensors_of
from ....ir import Plan
from ....ir.aten import Chunked, Trace, aten, origin_of, remove_dead
from ....ir.cuts import Split
from ....ir.outline import weights_shown
from ....ir.plan import copy_graph
from ....ir.redistribution import placement_of
from ....ir.values import Size, evaluate
from ...registry import register_pass
from .rewriter import Rewriter

#: The fewest tokens in a chunk: with fewer, a product mostly reads its weight. On the host, and on an accelerator.
HOST_TOKENS, DEVICE_TOKENS = 192, 1024
#: The fewest elements in a chunk of a wide tensor, so that launching its ops takes little of the time.
HOST_ELEMENTS, DEVICE_ELEMENTS = 2**21, 2**26
#: If the number of tokens varies, a head this wide runs in chunks however few the example has.
ALWAYS_WIDTH = 4096
#: About this many wide tensors of float32 exist at once in a loss's backward.
_COPIES = 3
#: A head that is split by vocabulary needs a fourth product to run in chunks, which so few do not pay for.
_FEWEST_SPLIT_CHUNKS = 4
#: The report says why a product stays whole if it widens by more than this, as no attention or MLP does.
_HEAD_RATIO = 4


@register_pass("chunk_products")
def chunk_products(plan: Plan) -> None:
    """Run a product whose wide result is only reduced again, such as a head with its loss, in chunks of tokens.

    If memory is short, so does one that another product reduces, as in an MLP. Its backward then computes it again.

    Needs: the trace.
    Leaves: a loop in place of each such product and the ops on its result. Results differ by rounding alone.
    """
    if plan.trace is None or plan.trace.is_layer:
        return
    if batched := _batched_heads(plan.trace.graph):
        plan.trace = replace(plan.trace, unchunked=batched)
    if not any(_candidates(plan, plan.trace.graph)):
        return
    trace = replace(plan.trace, graph=copy_graph(plan.trace.graph))
    rewriter, seen = Rewriter(trace), set[fx.Node]()
    for product in list(_candidates(plan, trace.graph)):
        if product in seen:
            continue
        where = origin_of(product).path or "model"
        try:
            analysis = TokenAnalysis(product)
            seen.update(analysis.cuts)
            if plan.thrift.chunks_layers or _is_head(analysis):
                step = _step(plan, analysis.width)
                rewriter.chunk(analysis, step)
                trace.chunked += (Chunked(where, analysis.width, step),)
        except Unchunkable as reason:
            if shape_of(product)[1] > _HEAD_RATIO * shape_of(product.all_input_nodes[-1])[0]:
                trace.unchunked += (f"{where} does not run in chunks: {reason}.",)
    remove_dead(trace.graph)
    plan.trace = trace if trace.chunked else replace(plan.trace, unchunked=trace.unchunked)


def run_in_chunks(graph: fx.Graph, step: int) -> None:
    """Rewrite a graph of wide ops, which has no backward, to run in chunks of `step` tokens. If it cannot, it stays."""
    if products := _products(graph):
        with contextlib.suppress(Unchunkable):
            Rewriter(Trace(graph)).chunk(TokenAnalysis(products[0]), step)
        remove_dead(graph)


def _products(graph: fx.Graph) -> list[fx.Node]:
    return sorted(node for op in PRODUCTS for node in graph.find_nodes(op="call_function", target=op))


def _batched_heads(graph: fx.Graph) -> tuple[str, ...]:
    """A note on each head that torch runs as a batch of products, which stays whole."""
    notes = []
    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        weight = product.all_input_nodes[-1]
        _, narrow, width = shape_of(weight)
        if origin_of(product).backward or not weights_shown(weight):
            continue
        if (
            isinstance(narrow, int)
            and isinstance(width, int)
            and width >= ALWAYS_WIDTH
            and width > _HEAD_RATIO * narrow
        ):
            notes.append(
                f"{origin_of(product).path or 'model'} does not run in chunks: torch runs it as {product.target}. "
                "A linear layer on a contiguous input would."
            )
    return tuple(notes)


def _candidates(plan: Plan, graph: fx.Graph) -> Iterator[fx.Node]:
    """The products of forward that widen their input, and whose chunks would save more than the sums for them take."""
    assert plan.trace
    sizes = plan.trace.example_sizes
    for product in _products(graph):
        (count, width), narrow = shape_of(product), shape_of(product.all_input_nodes[-1])[0]
        split = held if isinstance(held := placement_of(product), Split) else None
        if split and split.dim == 1:  # the members of a tensor group must all choose alike
            width = split.cut.local_size(0)
        if origin_of(product).backward or not (isinstance(width, int) and isinstance(narrow, int) and width > narrow):
            continue
        if not sympy.sympify(count).free_symbols <= sizes.keys():
            continue
        tokens = evaluate(count, sizes)
        pays = _COPIES * (tokens - _step(plan, width)) > narrow
        if split and not plan.thrift.chunks_layers:
            pays = pays and tokens > _FEWEST_SPLIT_CHUNKS * _step(plan, width)
        if plan.staging:  # each microbatch in flight holds a sum of its own
            pays = pays and tokens >= narrow
        # Rows are left open for microbatches and for the search, and not because batches have been seen to vary.
        varies = not (isinstance(count, int) or plan.staging or plan.trace.rows)
        if pays or (varies and width >= ALWAYS_WIDTH):
            yield product


def _step(plan: Plan, width: Size) -> int:
    tokens, elements = (HOST_TOKENS, HOST_ELEMENTS) if plan.on_host else (DEVICE_TOKENS, DEVICE_ELEMENTS)
    return max(tokens, 2 ** (elements // width).bit_length() // 2)


def _is_head(analysis: TokenAnalysis) -> bool:
    """Whether no other product reads the wide tensors in forward, and some op reduces them."""
    forward = [call for call in analysis.cuts if not origin_of(call).backward]
    if any(rule_for(call.target).product and any(map(analysis.is_wide, call.all_input_nodes)) for call in forward):
        return False
    return any(not analysis.is_wide(tensor) for call in forward for tensor in tensors_of(call))
