"""torch's collectives under the timing log, and the names that DeepSpeed adds to them."""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..errors import UsageError
from ..torch_compat.distributed import can_coalesce
from .launch import init_distributed, local_device
from .timing import Handle, timed

# torch 2.13 renames these two, and warns about the old names.
_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _gather_coalesced(
    output_tensor_lists: list[Any], input_tensor_list: list[Any], group: Any = None, async_op: bool = False
) -> Any:
    """Gather several tensors: into a list for each rank, as torch does, or a flat tensor each, as DeepSpeed does."""
    if all(isinstance(output, list) for output in output_tensor_lists):
        return dist.all_gather_coalesced(output_tensor_lists, input_tensor_list, group, async_op)
    pairs = zip(output_tensor_lists, input_tensor_list, strict=True)
    works = [work for output, tensor in pairs if (work := _gather_flat(output, tensor, group, async_op))]
    return Handle(works) if works else None


all_reduce = timed("all_reduce", "all_reduce", "tensor")
inference_all_reduce = timed("inference_all_reduce", "all_reduce", "tensor", function=dist.all_reduce)
all_reduce_coalesced = timed("all_reduce_coalesced", "all_reduce", "tensors")
reduce = timed("reduce", "reduce", "tensor")
reduce_scatter = timed("reduce_scatter", "reduce_scatter", "input_list")
reduce_scatter_tensor, reduce_scatter_single, reduce_scatter_fn = (
    timed(
        name, "reduce_scatter", "input", function=_scatter_flat, aliases={"output_tensor": "output", "tensor": "input"}
    )
    for name in ("reduce_scatter_tensor", "reduce_scatter_single", "reduce_scatter_fn")
)
all_gather = timed("all_gather", "all_gather", "tensor_list")
all_gather_into_tensor, all_gather_single, allgather_fn = (
    timed(name, "all_gather", "output_tensor", function=_gather_flat, aliases={"tensor": "input_tensor"})
    for name in ("all_gather_into_tensor", "all_gather_single", "allgather_fn")
)
all_gather_coalesced = timed(
    "all_gather_coalesced",
    "all_gather",
    "output_tensor_lists",
    function=_gather_coalesced,
    aliases={"output_tensors": "output_tensor_lists", "input_tensors": "input_tensor_list"},
)
gather = timed("gather", "gather", "tensor")
broadcast = timed("broadcast", "broadcast", "tensor")
scatter = timed("scatter", "scatter", "tensor")
all_to_all = timed("all_to_all", "all_to_all", "input_tensor_list")
all_to_all_single = timed("all_to_all_single", "all_to_all", "input", aliases={"tensor": "input"})
broadcast_object_list = timed("broadcast_object_list", "broadcast")
all_gather_object = timed("all_gather_object", "all_gather")
send = timed("send", "send", "tensor")
isend = timed("isend", "send", "tensor")
recv = timed("recv", "recv", "tensor")
irecv = timed("irecv", "recv", "tensor")
barrier = timed("barrier", "barrier")
monitored_barrier = timed("monitored_barrier", "barrier")


class P2POp(dist.P2POp):
    """One entry for `batch_isend_irecv`. Takes this module's `isend` and `irecv` as well as torch's."""

    def __new__(cls, op: Any, *args: Any, **kwargs: Any) -> "P2POp":
        return super().__new__(cls, {isend: dist.isend, irecv: dist.irecv}.get(op, op), *args, **kwargs)

    def __init__(self, op: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__({isend: dist.isend, irecv: dist.irecv}.get(op, op), *args, **kwargs)


def get_world_group() -> dist.ProcessGroup:
    """Return the group of all ranks."""
    if dist.group.WORLD is None:
        raise UsageError("there is no process group yet. Call comm.init_distributed() first.")
    return dist.group.WORLD


def get_global_rank(group: dist.ProcessGroup | None = None, group_rank: int = 0) -> int:
    """Return the world rank of a group's member."""
    return dist.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: dist.ProcessGroup | None = None) -> list[int]:
    """Return the world ranks of a group's members."""
    return dist.get_process_group_ranks(group or get_world_group())


def initialize_mesh_device(mesh_shape: Sequence[int], mesh_dim_names: Sequence[str]) -> DeviceMesh:
    """Arrange all ranks in a mesh, row by row."""
    init_distributed()
    if math.prod(mesh_shape) != (size := dist.get_world_size()):
        raise UsageError(
            f"a mesh of shape {tuple(mesh_shape)} does not hold {size} ranks. Its sizes must multiply to {size}."
        )
    device = "cpu" if dist.get_backend() == "gloo" else local_device().type
    return init_device_mesh(device, tuple(mesh_shape), mesh_dim_names=tuple(mesh_dim_names))


def has_reduce_scatter_tensor() -> bool:
    """Tell whether torch has this collective, as every supported version does."""
    return hasattr(dist, "reduce_scatter_tensor")


def has_all_gather_into_tensor() -> bool:
    """Tell whether torch has this collective, as every supported version does."""
    return hasattr(dist, "all_gather_into_tensor")


def has_all_reduce_coalesced() -> bool:
    """Tell whether torch has this collective, as every supported version does."""
    return hasattr(dist, "all_reduce_coalesced")


def has_coalescing_manager() -> bool:
    """Tell whether torch can merge several collectives into one launch."""
    return can_coalesce()
