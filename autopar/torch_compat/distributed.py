"""Process groups and collectives."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .patching import patched_unlocked

# torch 2.13 renamed both.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def process_groups() -> list[Any]:
    """Every process group of this process."""
    return list(dist.distributed_c10d._world.pg_map)


def has_nccl_communicators() -> bool:
    """Whether any process group has started NCCL. Most groups do so at their first call."""
    gpu = torch.device("cuda")
    backends = [group._get_backend(gpu) for group in process_groups() if gpu in group._device_types]
    return any(isinstance(backend, dist.ProcessGroupNCCL) and backend._is_initialized() for backend in backends)


def describe_group(group: Any, description: str) -> None:
    """Change a process group's `group_desc`."""
    group._set_group_desc(description)


def nccl_options(timeout: datetime.timedelta) -> Any:
    """Options for a group on high-priority streams. They repeat the group's timeout, or torch would warn."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return options


def can_coalesce() -> bool:
    """Whether torch can issue several collectives as one."""
    return hasattr(dist, "_coalescing_manager")


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward is running, or None."""
    return DistributedDataParallel._active_ddp_module


@contextlib.contextmanager
def meeting_only_members(name: str) -> Iterator[None]:
    """A block in which a new group has this name, and needs no process but its members.

    Torch would name it by how many groups a process has so far, and split NCCL's communicator from that of all.
    """
    with (
        patched_unlocked(dist.distributed_c10d, "_process_group_name", lambda *_, **__: name),
        patched_unlocked(dist.distributed_c10d, "_get_split_source", lambda *_: None),
    ):
        yield
