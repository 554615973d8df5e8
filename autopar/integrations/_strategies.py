"""What the strategies for Lightning's Trainer and for Fabric both do when ranks share a batch."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import api
from ..strategy import Strategy
from ._modules import warn_of_repeats


class SharingBatches:
    """Gives the ranks that share a batch one sampler index, and warns of gathers. It precedes either `DDPStrategy`."""

    _strategy: Strategy

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if not self._strategy.shared_batch:
            return super().distributed_sampler_kwargs  # type: ignore[misc]
        index, count = api.data_parallel(self._strategy)
        return {"num_replicas": count, "rank": index}

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group is None or group is dist.group.WORLD:
            warn_of_repeats(self._strategy, "all_gather")
        return super().all_gather(tensor, group, sync_grads)  # type: ignore[misc]
