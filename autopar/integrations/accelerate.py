"""An `Accelerator` that compiles models where the stock one wraps them in DDP."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .. import api
from ..checkpoint import load
from ..checkpoint.gathering import gathered
from ..checkpoint.state import innermost
from ..runtime.model import find_forward, forward_of
from ..runtime.sharded import shard_state
from ..strategy import StrategyLike, as_strategy
from ..torch_compat.dynamo import unwrapped
from ._modules import move_to
from ._preparing import prepare_without_ddp, refuse_other_engines
from ._sharing import SharingAccelerator

__all__ = ["Accelerator"]


class Accelerator(SharingAccelerator):
    """`accelerate.Accelerator`, with the same arguments and a `strategy`. `docs/integrations.md` has the details.

    `prepare` compiles each model in place, unless it is compiled already. `example` is as in `autopar.compile`.
    """

    def __init__(self, *args: Any, strategy: StrategyLike, example: Any = None, **options: Any) -> None:
        self._strategy, self._example = as_strategy(strategy), example
        super().__init__(*args, **options)
        refuse_other_engines(self)
        self.follow(self._strategy)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if self.device_placement if device_placement is None else device_placement:
            move_to(model, self.device)
        prepare_without_ddp(self, unwrapped(model))
        return model if find_forward(model) else api.compile(model, self._strategy, example=self._example)

    def join_uneven_inputs(
        self, joinables: Sequence[nn.Module], even_batches: bool | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Return the block of `model.join()`, unless the loaders give all ranks equally many batches."""
        return _joining(self, joinables[0], self.even_batches if even_batches is None else even_batches)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return a copy of the whole weights, on the host.

        Unless each rank has them whole, every rank calls this, and only those that save get any.
        """
        if not (forward := find_forward(model)):
            return super().get_state_dict(model, unwrap)
        keep = self._saves or forward.engine.weights.are_whole_everywhere()
        state = gathered(unwrapped(model).state_dict(keep_vars=True), keep)
        return state if keep else {}

    @property
    def _saves(self) -> bool:
        return bool(
            self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process
        )

    def save_state(self, *args: Any, **options: Any) -> Any:
        """Write the files that the stock `Accelerator` would."""
        with contextlib.ExitStack() as hooks:
            for optimizer in map(innermost, self._optimizers):
                hooks.enter_context(
                    optimizer.register_state_dict_post_hook(lambda _, state: gathered(state, self._saves))
                )
            return super().save_state(*args, **options)

    def load_state(self, *args: Any, **options: Any) -> Any:
        """Read the files that `save_state` or the stock `Accelerator` wrote."""
        with self.register_load_state_pre_hook(self._load_weights):
            result = super().load_state(*args, **options)
        for optimizer in self._optimizers:
            shard_state(innermost(optimizer))
        return result

    def _load_weights(self, models: list[nn.Module], folder: str) -> None:
        """Let each rank read its own parts of safetensors files. Accelerate loads the models that are left."""
        files = [Path(folder, f"model{f'_{index}' if index else ''}.safetensors") for index in range(len(models))]
        if all(file.exists() for file in files):
            for file, model in zip(files, models):
                load(file, model)
            models.clear()


@contextlib.contextmanager
def _joining(accelerator: Any, model: nn.Module, even_batches: bool) -> Iterator[None]:
    samplers = [getattr(loader, "batch_sampler", None) for loader in accelerator._dataloaders]
    before = [(sampler, sampler.even_batches) for sampler in samplers if sampler and hasattr(sampler, "even_batches")]
    for sampler, _ in before:
        sampler.even_batches = even_batches
    try:
        with forward_of(model).engine.join.block(enable=not even_batches):
            yield
    finally:
        for sampler, value in before:
            sampler.even_batches = value
