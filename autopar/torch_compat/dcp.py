"""`torch.distributed.checkpoint`, on one rank at a time. Importing it is slow, so each function does that itself."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def read_index(folder: Path) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    """Unpickle a folder's metadata. For each key: a meta tensor, or None for an object; and its nested path."""
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

    metadata = FileSystemReader(folder).read_metadata()
    types = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        if isinstance(entry, TensorStorageMetadata)
        else None
        for key, entry in metadata.state_dict_metadata.items()
    }
    return types, metadata.planner_data or {}


def read_entries(folder: Path, targets: dict[str, Any]) -> dict[str, Any]:
    """Fill the tensors among these targets, and replace the others by what is stored under their keys."""
    from torch.distributed import checkpoint

    planner = checkpoint.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            checkpoint.load(targets, storage_reader=checkpoint.FileSystemReader(folder), planner=planner, no_dist=True)
    except checkpoint.CheckpointException as failure:  # it is no `Exception`
        raise failure.failures[0][0] from None
    return dict(planner.state_dict)


def unflattened(values: dict[str, Any], paths: Mapping[str, Any]) -> dict[str, Any]:
    """Put flat entries back into the dicts and lists that they came from."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(values, dict(paths))
