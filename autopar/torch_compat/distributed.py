"""Process groups and collectives."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .patching import patched_unlocked


def all_gather_grouped(wholes: list[Tensor], parts: list[Tensor], group: Any) -> None:
    """Gather each flat tensor from its members' parts, all in one launch on the current stream."""
    options = dist.distributed_c10d.AllgatherOptions()
    gather = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced  # before 2.13
    _run_now(gather, wholes, parts, options=options)


def reduce_scatter_grouped(parts: list[Tensor], wholes: list[Tensor], group: Any) -> None:
    """Sum this member's part of each flat tensor, all in one launch on the current stream."""
    options = dist.distributed_c10d.ReduceScatterOptions()
    scatter = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    _run_now(scatter, parts, wholes, options=options)


def all_reduce_grouped(tensors: list[Tensor], group: Any) -> None:
    """Sum each tensor in place, all in one launch on the current stream."""
    _run_now(group.allreduce_coalesced, tensors, options=dist.distributed_c10d.AllreduceCoalescedOptions())


def _run_now(collective: Any, *lists: list[Tensor], options: Any) -> None:
    options.asyncOp = False
    if (work := collective(*lists, options)) is not None:
        work.wait()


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
