"""A strategy for Lightning's `Fabric`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn

from .. import api
from ..checkpoint.gathering import gathered
from ..runtime.model import find_forward
from ..strategy import StrategyLike, as_strategy
from ._modules import move_to, parts_of, refuse_ddp_options, seed_workers_by, warn_of_repeats
from ._strategies import SharingBatches

__all__ = ["AutoparFabricStrategy"]


class AutoparFabricStrategy(SharingBatches, DDPStrategy):
    """Trains as `strategy="ddp"` does, under an autopar strategy. `docs/integrations.md` has the details.

    `example` is as in `autopar.compile`. The other options are those that `DDPStrategy` has for its processes.
    """

    def __init__(self, strategy: StrategyLike, *, example: Any = None, **options: Any) -> None:
        super().__init__(**options)
        refuse_ddp_options(self._ddp_kwargs)
        self._strategy, self._example = as_strategy(strategy), example
        self._backward_sync_control = _NoSync()

    def process_dataloader(self, dataloader: Any) -> Any:
        seed_workers_by(dataloader, self.distributed_sampler_kwargs["rank"])
        return super().process_dataloader(dataloader)

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if isinstance(reduce_op, str) and reduce_op == "sum" and (group is None or group is dist.group.WORLD):
            warn_of_repeats(self._strategy, "a sum by all_reduce")
        return super().all_reduce(tensor, group, reduce_op)

    def setup_module(self, module: nn.Module) -> nn.Module:
        for part in _parts(module):
            if not find_forward(part):
                api.compile(part, self._strategy, example=self._example)
        return module

    def module_to_device(self, module: nn.Module) -> None:
        move_to(module, self.root_device)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        whole = gathered(self._convert_stateful_objects_in_state(state, filter or {}), self.is_global_zero)
        super().save_checkpoint(path, whole, storage_options)


def _parts(module: nn.Module) -> list[nn.Module]:
    return parts_of(module) if hasattr(module, "training_step") else [module]


class _NoSync:
    """Serves `Fabric.no_backward_sync`."""

    @contextlib.contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in _parts(module) if enabled else ():
                stack.enter_context(api.no_sync(part))
            yield
