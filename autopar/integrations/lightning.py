"""A strategy for Lightning's `Trainer`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from .. import api
from ..checkpoint.gathering import gathered
from ..runtime.engine import Engine
from ..runtime.model import find_forward, forward_of
from ..runtime.sharded import shard_state
from ..strategy import StrategyLike, as_strategy
from ..strategy.options import sharers_of
from ._modules import move_to, parts_of, refuse_ddp_options
from ._strategies import SharingBatches

__all__ = ["AutoparStrategy"]


class AutoparStrategy(SharingBatches, DDPStrategy):
    """Trains as `strategy="ddp"` does, under an autopar strategy. `docs/integrations.md` has the details.

    `example` is as in `autopar.compile`. The other options are those that `DDPStrategy` has for its processes.
    """

    strategy_name = "autopar"
    model: Any

    def __init__(self, strategy: StrategyLike, *, example: Any = None, **options: Any) -> None:
        super().__init__(**options)
        refuse_ddp_options(self._ddp_kwargs | {"ddp_comm_hook": self._ddp_comm_hook})
        self._strategy, self._example = as_strategy(strategy), example
        self._parts: list[nn.Module] = []
        self._buffers_are_due = self._syncs = True

    def process_dataloader(self, dataloader: Any) -> Any:
        _auto_add_worker_init_fn(dataloader, self.distributed_sampler_kwargs["rank"])  # before Lightning does, by rank
        return super().process_dataloader(dataloader)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """Count a shared batch once in the sums that `self.log` asks for. Lightning's own votes pass a `ReduceOp`."""
        repeats = self.global_rank % sharers_of(self._strategy)
        is_logged_sum = isinstance(reduce_op, str) and reduce_op == "sum" and group in (None, dist.group.WORLD)
        if repeats and is_logged_sum and isinstance(tensor, Tensor):
            tensor.zero_()  # the stock reduction is in place too
        return super().reduce(tensor, group, reduce_op)

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        if not any(map(find_forward, self.model.modules())):
            if trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
            self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self._parts = parts_of(self.model)
        for part in self._parts:
            if not find_forward(part):
                api.compile(part, self._strategy, example=self._example)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        if any(parameter.is_meta for parameter in self.model.parameters()):
            move_to(self.model, self.root_device)
            self.model._device = self.root_device
        else:
            self.model.to(self.root_device)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in () if self._reduces_at_once else self._parts:
                stack.enter_context(api.no_sync(part))
            stack.callback(setattr, self, "_syncs", self._syncs)
            self._syncs = False
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_buffers()
        return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        for engine in self._engines() if self._buffers_are_due else ():  # a callback may have swapped them
            engine.follow_buffers("a validation step")
        self._follow_buffers()
        return super().validation_step(*args, **kwargs)

    def post_backward(self, closure_loss: Tensor) -> None:
        """Average what no call of a part has: that of a part which this step left out, or whose layers it called."""
        for engine in self._engines() if self._syncs else ():
            mesh = engine.comm_context.mesh
            if mesh.world_size > 1 and (not mesh.divides_model or self._reduces_at_once):
                with engine.collectively():
                    engine.gradients.average_all()
                engine.shows_own = False

    @property
    def _reduces_at_once(self) -> bool:
        """Whether to do without `no_sync`: only a call reduces split gradients, and a step may go around a part."""
        may_go_around = len(self._parts) > 1 or self._parts[0] is self.model
        strategy = self._strategy
        return may_go_around and strategy.tensor * strategy.context * strategy.expert > 1 and strategy.pipeline == 1

    def _engines(self) -> list[Engine]:
        return [forward_of(part).engine for part in self._parts]

    def _follow_buffers(self) -> None:
        """Give rank 0's values, when DDP would, to the buffers that a step may read without calling a compiled part."""
        if self._buffers_are_due:
            inside = {id(buffer) for part in self._parts if part is not self.model for buffer in part.buffers()}
            for buffer in self.model.buffers():
                if id(buffer) not in inside:
                    dist.broadcast(buffer.data, 0)
        self._buffers_are_due = self._syncs and torch.is_grad_enabled()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(gathered(checkpoint, self.is_global_zero), filepath, storage_options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            optimizer.load_state_dict(state)
            shard_state(optimizer)

    def teardown(self) -> None:
        """End a run. The model stays where it is, since a compiled one cannot move to the host."""
        for plugin in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            plugin.teardown()
