"""What `torch.distributed.checkpoint` asks of a sharded tensor. Importing it is slow, so each function does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .tensor import ShardedTensor


def chunks(tensor: ShardedTensor) -> list[Any]:
    """Describe this rank's part, unless it has none."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if tensor.numel() and not tensor.local.numel():
        return []
    box = tensor.placed.box(tensor.shard_group.rank) if tensor.dim() else ()
    return [ChunkStorageMetadata(torch.Size(each.start for each in box), torch.Size(map(len, box)))]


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


def part(tensor: ShardedTensor) -> Tensor:
    """The memory that a save reads, and a load fills."""
    return tensor.settled() if tensor.dim() else tensor.settled().view(())
