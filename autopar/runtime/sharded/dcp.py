"""What `torch.distributed.checkpoint` asks of a sharded tensor. Importing it is slow, so each function does."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...ir.placement import Layout

if TYPE_CHECKING:
    from .tensor import ShardedTensor


def chunks(tensor: ShardedTensor) -> list[Any]:
    """Describe each box of this rank's part, unless it has none."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if tensor.numel() and not tensor.local.numel():
        return []
    boxes = [box if tensor.dim() else () for box, _ in tensor.placed.boxes(tensor.shard_group.rank)]
    return [ChunkStorageMetadata(torch.Size(each.start for each in box), torch.Size(map(len, box))) for box in boxes]


def write_items(tensor: ShardedTensor, name: str) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(tensor.local)
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunks(tensor)
    ]


def part(tensor: ShardedTensor, index: Any) -> Tensor:
    """Return the memory of the chunk at `index`, which a save reads and a load fills."""
    local = tensor.settled() if tensor.dim() else tensor.settled().view(())
    return local[_indices(tensor.placed, tensor.shard_group.rank)[index.offset]] if tensor.placed.split else local


@functools.lru_cache(maxsize=16)  # torch asks for one chunk at a time, and a part may have thousands
def _indices(layout: Layout, rank: int) -> dict[tuple[int, ...], tuple[slice, ...]]:
    """The index into a rank's part of each of its boxes, by the box's first corner."""
    return {tuple(each.start for each in box): index for box, index in layout.boxes(rank)}
