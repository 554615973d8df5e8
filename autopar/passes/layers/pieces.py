"""Cuts the products beside a transfer into pieces, so that a member computes its own tokens while others travel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from ...analysis.tokens import PRODUCTS, shape_of
from ...ir import Plan
from ...ir.aten import ancestors, aten, origin_of, remove_dead
from ...ir.cuts import SplitTokens
from ...ir.outline import weights_shown
from ...ir.placement import Partial, Replicate
from ...ir.redistribution import placement_of, redistribute, redistribution_of
from ...ir.values import Size
from ..registry import register_pass
from .parts import PartBuilder

#: In a larger group, a member's own tokens take too little time to pay for joining the pieces.
MOST_MEMBERS = 4
_ROWS = SplitTokens((0,))


@register_pass("cut_products")
def cut_products(plan: Plan) -> None:
    """In forward, multiply a member's own tokens while the others' arrive, or while their sums do.

    Needs: the trace of a member that shares a batch, which no other plan shares.
    Leaves: the same transfers, and results that differ by rounding alone.
    """
    if not (plan.trace and plan.strategy.shared_batch and plan.strategy.overlap) or plan.mesh.tensor > MOST_MEMBERS:
        return
    graph = plan.trace.graph
    builder = PartBuilder(graph, plan.trace.example_sizes, plan.mesh.tensor, plan.member)
    for node in graph.find_nodes(op="call_function", target=redistribute):
        moved = redistribution_of(node)
        if moved and not origin_of(node).backward:
            if isinstance(moved.source, SplitTokens) and moved.source.dims == _leading(moved.shape):
                for product in list(_products_of(node)):
                    _after_gather(builder, node, product)
            elif (moved.source, moved.target) == (Partial(), _ROWS):
                _before_sum(builder, node)
    remove_dead(graph)


def _leading(shape: tuple[Size, ...]) -> tuple[int, ...]:
    return tuple(dim for dim, size in enumerate(shape[:-1]) if size != 1)


def _products_of(tensor: fx.Node) -> Iterator[fx.Node]:
    """The products of forward that multiply the rows of this tensor by a weight."""
    for user in tensor.users:
        if user.op == "output" or origin_of(user).backward or origin_of(user).block != origin_of(tensor).block:
            continue
        if user.target in (aten.view.default, aten.alias.default) and shape_of(user)[-1:] == shape_of(tensor)[-1:]:
            yield from _products_of(user)
        elif _multiplies_by_a_weight(user, tensor):
            yield user


def _multiplies_by_a_weight(call: fx.Node, rows: fx.Node) -> bool:
    is_product = call.target in PRODUCTS and call.args[-2] is rows
    return is_product and _is_alike_for_rows(call) and all(map(weights_shown, _others(call)))


def _others(product: fx.Node) -> list[Any]:
    return [*product.args[:-2], product.args[-1]]


def _is_alike_for_rows(product: fx.Node) -> bool:
    return all(len(shape_of(addend)) < 2 for addend in _others(product)[:-1])


def _on_rows(builder: PartBuilder, product: fx.Node, rows: fx.Node) -> fx.Node:
    fake = builder.fake(product.meta["val"], (shape_of(rows)[0], shape_of(product)[1]))
    args = *product.args[:-2], rows, product.args[-1]
    return builder.add(product.target, args, fake, placement_of(product) or Replicate(), product.kwargs)


def _rows_of(builder: PartBuilder, product: fx.Node, start: Size, end: Size) -> fx.Node:
    whole: Any = product.args[-2]
    return _on_rows(builder, product, builder.slice(whole, 0, start, end, placement_of(whole) or Replicate()))


def _around(builder: PartBuilder, product: fx.Node, own: Callable[[], fx.Node]) -> fx.Node:
    """A product's result for the other members' tokens, with something else in the place of this member's."""
    tokens = shape_of(product)[0]
    start, end = builder.share(tokens)
    before = [_rows_of(builder, product, 0, start)] if builder.member else []
    after = [_rows_of(builder, product, end, tokens)] if builder.member < builder.members - 1 else []
    return builder.cat([*before, own(), *after], 0, placement_of(product) or Replicate())


def _after_gather(builder: PartBuilder, gather: fx.Node, product: fx.Node) -> None:
    graph, following = builder.graph, gather.next
    for node in sorted(ancestors(_others(product))):
        if node > following:
            following.prepend(node)
        elif node is following:
            following = node.next
    builder.origin = origin_of(product)
    with builder.at(following):
        start, end = builder.share(shape_of(product)[0])
        rows = builder.view(gather.all_input_nodes[0], (end - start, shape_of(gather)[-1]), _ROWS)
        own = _on_rows(builder, product, rows)
    with builder.at(product):
        product.replace_all_uses_with(_around(builder, product, lambda: own))
    graph.erase_node(product)


def _before_sum(builder: PartBuilder, scatter: fx.Node) -> None:
    (product,) = scatter.all_input_nodes
    if product.target not in PRODUCTS or len(product.users) > 1 or not _is_alike_for_rows(product):
        return
    fake, readers, builder.origin = scatter.meta["val"], list(scatter.users), origin_of(scatter)

    def zeros() -> fx.Node:
        shape, options = (
            [builder.size(size) for size in shape_of(scatter)],
            {"dtype": fake.dtype, "device": fake.device},
        )
        return builder.add(aten.zeros.default, (shape,), fake, Partial(), options)

    with builder.at(scatter):
        scatter.replace_input_with(product, _around(builder, product, zeros))
    with builder.at(scatter.next):
        own = _rows_of(builder, product, *builder.share(shape_of(product)[0]))
        total = builder.add(aten.add.Tensor, (own, scatter), fake, _ROWS)
    for reader in readers:
        reader.replace_input_with(scatter, total)
