"""The processes that train one model."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ..errors import UsageError
from ..torch_compat.distributed import meeting_only_members


@dataclass(frozen=True)
class Members:
    """A process group's members, or with None all processes. Everywhere else, a rank is a place among them."""

    group: Any = None

    @staticmethod
    def of(group: Any) -> Members:
        if group is None or group is dist.group.WORLD:
            return Members()
        if isinstance(group, int):  # what `new_group` gives to the processes that it leaves out
            raise UsageError("This rank is not in process_group. Call autopar.compile only on the ranks that are.")
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(
                f"process_group must come from torch.distributed.new_group or a mesh's get_group; this is a "
                f"{type(group).__name__}."
            )
        return Members(group)

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    @property
    def store(self) -> dist.Store:
        group: Any = self.group or dist.group.WORLD
        store: dist.Store = group.get_group_store()
        return store

    def global_ranks(self, ranks: Sequence[int] | None = None) -> list[int]:
        """What torch's default group calls these ranks; by default, all."""
        ranks = range(self.size) if ranks is None else ranks
        return [dist.get_global_rank(self.group, rank) for rank in ranks] if self.group else list(ranks)

    def are_all_in(self, group: Any) -> bool:
        if group.size() == dist.get_world_size():
            return True
        return bool(self.group) and set(self.global_ranks()) <= set(dist.get_process_group_ranks(group))

    def new_group(
        self, ranks: Sequence[int], name: str, backend: str, timeout: datetime.timedelta | None = None, **options: Any
    ) -> Any:
        """Collective: make a group of some members. `name` is the same on all, and no other group's."""
        if self.group is None:
            return dist.new_group(list(ranks), timeout, backend, **options)
        with meeting_only_members(f"autopar-{name}"):
            return dist.new_group(self.global_ranks(ranks), timeout, backend, use_local_synchronization=True, **options)
