"""Makes a region add to its pending gradients in place, with no temporary as large as the weight."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from ...ir import Role
from ...ir.aten import arguments, aten


def accumulate_in_place(graph: fx.Graph) -> None:
    """Rewrite the additions to pending gradients to work in place, in a region that runs eagerly.

    Nothing else refers to a pending sum, so the result is the same.
    """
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
        if private and term.target is aten.mm.default:
            add.target, add.args = _add_product, (total, *term.args, transposed)
        elif private and not transposed and _is_plain_lookup(term):
            add.target, add.args = _add_rows, (total, *term.args[:2], term.args[3])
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


def _add_product(total: Tensor, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    return total.addmm_(right.t(), left.t()) if transposed else total.addmm_(left, right)


def _add_rows(total: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    rows, indices = rows.reshape(-1, total.shape[1]), indices.reshape(-1)
    return total.index_add_(0, indices, rows if padding < 0 else rows.masked_fill((indices == padding)[:, None], 0))
