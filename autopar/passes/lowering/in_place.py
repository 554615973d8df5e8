"""Makes a region's ops write over memory that nothing reads again."""

from __future__ import annotations

from typing import Any

from torch import fx

from ...analysis.reuse import reusable
from ...ir import Plan, Role
from ...ir.aten import arguments, aten
from ...torch_compat.operators import schema_of
from ..registry import register_pass


@register_pass("accumulate_in_place")
def accumulate_in_place(plan: Plan) -> None:
    """Add to pending gradients in place, and where a product allows it with no temporary as large as the weight.

    Needs: specialized variants.
    Leaves: the same results, since nothing else refers to a pending sum.
    """
    for variant, graph in plan.variants.items():
        if not variant.observed:
            _accumulate(graph)


@register_pass("reuse_memory")
def reuse_memory(plan: Plan) -> None:
    """Make each op that can write its result over a dead temporary do so. The cost model counts on that.

    Needs: specialized variants.
    Leaves: the same results. No operand of a region is written.
    """
    for variant, graph in plan.variants.items():
        if not variant.observed:
            overwrite_temporaries(graph)


def overwrite_temporaries(body: fx.Graph) -> None:
    for node, operand in reusable(body).items():
        target: Any = node.target
        if "_backward" in target.__name__:  # these have no in-place form, but one that is told where to write
            node.target = getattr(target.overloadpacket, "grad_input", None) or target.overloadpacket.out
            node.update_kwarg(schema_of(node.target).arguments[-1].name, operand)
            continue
        name, overload = target.__name__.split(".")
        node.args = node.args if operand is node.args[0] else node.args[::-1]
        # `mul_.Scalar` would round its number to a 16-bit tensor's type.
        node.target = getattr(getattr(aten, f"{name}_"), "Tensor" if name == "mul" else overload)


def _accumulate(graph: fx.Graph) -> None:
    for total in graph.find_nodes(op="placeholder"):
        if total.meta["value"].role is not Role.PENDING or [user.target for user in total.users] != [aten.add.Tensor]:
            continue
        (add,) = total.users
        path: list[Any] = [add.args[1]]
        while path[-1].target is aten.t.default:
            path.append(path[-1].args[0])
        term, transposed = path[-1], len(path) % 2 == 0
        alike = "val" in term.meta and term.meta["val"].dtype == total.meta["val"].dtype
        private = alike and all(len(node.users) == 1 for node in path)
        with graph.inserting_before(add):
            if private and term.target is aten.mm.default:
                factors = (
                    [graph.call_function(aten.t.default, (f,)) for f in term.args[::-1]] if transposed else term.args
                )
                add.target, add.args = aten.addmm_.default, (total, *factors)
            elif private and not transposed and _is_plain_lookup(term):
                add.target, add.args = aten.index_add_.default, (total, 0, *_indices_and_rows(term))
            else:
                add.target = aten.add_.Tensor
                continue
        for node in path:
            graph.erase_node(node)


def _is_plain_lookup(node: fx.Node) -> bool:
    """Whether this is an embedding's backward that `index_add_` can replace.

    On an accelerator `index_add_` sums in no fixed order, so the embedding's own kernel stays.
    """
    if node.target is not aten.embedding_dense_backward.default:
        return False
    return node.meta["val"].device.type == "cpu" and not arguments(node)["scale_grad_by_freq"]


def _indices_and_rows(lookup: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Add the ops that flatten the operands of an embedding's backward. The padding's rows become zero."""
    add, given = lookup.graph.call_function, arguments(lookup)
    indices = add(aten.reshape.default, (given["indices"], [-1]))
    rows = add(aten.reshape.default, (given["grad_output"], [-1, int(lookup.meta["val"].shape[1])]))
    if given["padding_idx"] >= 0:
        padding = add(aten.unsqueeze.default, (add(aten.eq.Scalar, (indices, given["padding_idx"])), 1))
        rows = add(aten.masked_fill.Scalar, (rows, padding, 0))
    return indices, rows
