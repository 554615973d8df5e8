"""Averages the sparse gradient of an embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from .comm_context import CommContext


def average_sparse(parameter: Tensor, comm_context: CommContext) -> Tensor:
    """Collective: return the average of the ranks' `.grad`, with the rows that any rank has touched.

    A touched row counts even if its gradient is zero: `SparseAdam` steps it. If any rank's gradient is dense, as when a
    head shares the weight, the result is.
    """
    gradient, count = parameter.grad, len(parameter)
    marks = torch.zeros(count + 1, dtype=torch.uint8, device=parameter.device)  # each row, then "dense"
    if gradient is not None and gradient.is_sparse:
        gradient = gradient.coalesce()
        marks[gradient.indices()[0]] = 1
    elif gradient is not None:
        marks[count] = 1
    comm_context.maximum(marks, "backward")
    if marks[count]:
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        comm_context.average(dense)
        return dense
    rows = marks.nonzero()[:, 0]
    values = parameter.new_zeros(len(rows), *parameter.shape[1:])
    if gradient is not None:
        values[torch.searchsorted(rows, gradient.indices()[0])] = gradient.values()
    comm_context.average(values)
    return torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False, is_coalesced=True)
