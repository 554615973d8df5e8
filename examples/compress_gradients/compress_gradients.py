"""Send large gradients in bfloat16. Small ones, such as norms and biases, cost little and stay exact."""

import torch

import autopar
from autopar import ir

SMALLEST = 64 * 1024  # bytes


@autopar.register_pass("compress_gradients", after="insert_collectives")
def compress_gradients(plan: ir.Plan) -> None:
    """Reduce float32 gradients of 64 KiB and more in bfloat16.

    Needs: one reduction for each gradient. Bucketing, which comes next, keeps the two dtypes apart.
    """
    for graph in plan.graphs():
        for node in ir.reductions(graph):
            collective = ir.collective_of(node)
            if collective.dtype == torch.float32 and collective.nbytes >= SMALLEST:
                ir.change_collective(plan, node, dtype=torch.bfloat16)
