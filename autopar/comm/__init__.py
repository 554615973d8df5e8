"""A drop-in for `torch.distributed` and `deepspeed.comm`, with launch discovery and a timing log.

A name that is not listed here is torch's own.
"""

import types
from typing import Any

import torch.distributed
from torch.distributed import (
    ReduceOp,
    destroy_process_group,
    get_rank,
    get_world_size,
    is_available,
    is_initialized,
    new_group,
)

from ..distributed.log import configure
from .functions import (
    P2POp,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    all_gather_object,
    all_gather_single,
    all_reduce,
    all_reduce_coalesced,
    all_to_all,
    all_to_all_single,
    allgather_fn,
    barrier,
    broadcast,
    broadcast_object_list,
    gather,
    get_all_ranks_from_group,
    get_global_rank,
    get_world_group,
    has_all_gather_into_tensor,
    has_all_reduce_coalesced,
    has_coalescing_manager,
    has_reduce_scatter_tensor,
    inference_all_reduce,
    initialize_mesh_device,
    irecv,
    isend,
    monitored_barrier,
    recv,
    reduce,
    reduce_scatter,
    reduce_scatter_fn,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
    send,
)
from .launch import get_local_rank, init_distributed, local_device
from .summary import log_summary
from .timing import batch_isend_irecv

__all__ = [
    "P2POp",
    "ReduceOp",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "allgather_fn",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "configure",
    "destroy_process_group",
    "gather",
    "get_all_ranks_from_group",
    "get_global_rank",
    "get_local_rank",
    "get_rank",
    "get_world_group",
    "get_world_size",
    "has_all_gather_into_tensor",
    "has_all_reduce_coalesced",
    "has_coalescing_manager",
    "has_reduce_scatter_tensor",
    "inference_all_reduce",
    "init_distributed",
    "initialize_mesh_device",
    "irecv",
    "is_available",
    "is_initialized",
    "isend",
    "local_device",
    "log_summary",
    "monitored_barrier",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_fn",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]


def __getattr__(name: str) -> Any:
    # torch's submodules are left out, lest they hide one of ours that is not imported yet.
    if name.startswith("__") or isinstance(value := getattr(torch.distributed, name, types), types.ModuleType):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return value
