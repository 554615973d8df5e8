"""Makes Accelerate count the ranks that share a batch as one process."""

from __future__ import annotations

import functools
import math
import random
from types import SimpleNamespace
from typing import Any

import accelerate
import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import RandomSampler

from .. import api
from ..errors import UsageError
from ..strategy import Strategy
from ._modules import seed_workers_by


class SharingAccelerator(accelerate.Accelerator):
    """An `Accelerator` whose counts, loaders, gathers and schedulers are those of one process for each batch.

    `state` and `is_main_process` still describe the real processes.
    """

    #: The number of consecutive ranks that feed one batch.
    sharers = 1

    def follow(self, strategy: Strategy) -> None:
        self.sharers = self.state.num_processes // api.data_parallel(strategy)[1] if strategy.shared_batch else 1

    @property
    def num_processes(self) -> int:
        return self.state.num_processes // self.sharers

    @property
    def process_index(self) -> int:
        return self.state.process_index // self.sharers

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    @property
    def _speaks_for_group(self) -> bool:
        return self.state.process_index % self.sharers == 0

    def share_random_state(self) -> None:
        """Collective: give each rank the host's random state of its group's first, from which collators draw."""
        states = gather_object([(random.getstate(), np.random.get_state(), torch.get_rng_state())])
        of_python, of_numpy, of_torch = states[self.process_index * self.sharers]
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)

    def gather(self, tensor: Any) -> Any:
        def once_for_each_group(rows: torch.Tensor) -> torch.Tensor:
            return torch.cat(rows.tensor_split(self.state.num_processes)[:: self.sharers])

        everyones = super().gather(tensor)
        return everyones if self.sharers == 1 else recursively_apply(once_for_each_group, everyones)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not self._speaks_for_group and (use_gather_object or not _is_all_tensors(input_data)):
            return super().gather_for_metrics([], use_gather_object=True)
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if not self._speaks_for_group and reduction not in ("mean", "max"):
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self.sharers > 1:
            prepared.__class__, prepared.batches = _SchedulerOfBatches, self.num_processes
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        loader = super().prepare_data_loader(data_loader, *args, **options)
        if self.sharers == 1 or loader is data_loader:
            return loader
        seed_workers_by(loader.base_dataloader, self.process_index)
        if isinstance(loader, DataLoaderDispatcher):
            loader.slice_fn = functools.partial(_slice_of_group, loader.slice_fn, self.sharers, self.num_processes)
        elif self.num_processes == 1 and type(loader.get_sampler()) is RandomSampler:
            loader.rng_types = [*loader.rng_types, "torch"]  # Accelerate sees nobody with whom to agree on the shuffle
        return self.dispatching_to_groups(loader)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return self.dispatching_to_groups(super().skip_first_batches(dataloader, num_batches))

    def dispatching_to_groups(self, loader: Any) -> Any:
        """Make a loader that rank 0 reads for all ranks take one batch for each group in a step."""
        if self.sharers > 1 and isinstance(loader, DataLoaderDispatcher):
            rank = self.state.process_index  # the real one, so that only rank 0 reads
            loader.state = SimpleNamespace(num_processes=self.num_processes, process_index=rank, device=self.device)
        return loader


class _SchedulerOfBatches(AcceleratedScheduler):
    """Steps once for each batch of a step, where the stock one does so for each process."""

    batches: int

    def step(self, *args: Any, **options: Any) -> None:
        has_stepped = self.gradient_state.sync_gradients and not any(each.step_was_skipped for each in self.optimizers)
        if self.split_batches or not (self.step_with_optimizer and has_stepped):
            return super().step(*args, **options)
        for _ in range(self.batches):
            if getattr(self.scheduler, "_step_count", 0) <= getattr(self.scheduler, "total_steps", math.inf):
                self.scheduler.step(*args, **options)


def _slice_of_group(
    cut: Any, sharers: int, groups: int, batch: Any, rows: slice, process_index: int, num_processes: int
) -> Any:
    """Cut the rows of this rank's group out of a dispatched batch, given those that Accelerate picks for the rank."""
    if num_processes != groups:
        raise UsageError(
            "This copy of a prepared loader does not know that ranks share a batch. Call the accelerator's own "
            "skip_first_batches, and not the function of that name."
        )
    index, size = process_index // sharers, rows.stop - rows.start
    if rows.start:  # the rows from 0 are rank 0's, or those that all ranks keep to fill the last batch
        rows = slice(index * size, (index + 1) * size)
    return cut(batch, rows, process_index=index, num_processes=groups)


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
