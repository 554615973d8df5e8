"""The contenders for one long sequence: DeepSpeed's Ulysses, and one rank that runs all of it."""

import torch
from torch.nn.functional import pad

from .trainers import DeepSpeed, Trainer, import_deepspeed
from .workloads import ADAMW


class OneRank(Trainer):
    """The first rank trains. The others rest, so that it has the machine to itself."""

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor | None:
        return None if self.rank.index else super().forward(batch)

    def update(self, loss: torch.Tensor) -> None:
        if not self.rank.index:
            super().update(loss)


class Ulysses(DeepSpeed):
    """All ranks form one group. The script shifts the labels, numbers the positions and cuts the batch."""

    def distribute(self, model: torch.nn.Module, stage: int) -> torch.nn.Module:
        deepspeed, workload, ranks = import_deepspeed(), self.workload, self.rank.world_size
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        deepspeed.init_distributed(auto_mpi_discovery=False)
        groups = UlyssesSPAttentionHF.register_with_transformers(
            model, "sdpa", ranks, workload.rows, workload.length, seq_length_is_variable=False
        )
        zero = {"stage": stage, "overlap_comm": self.rank.device != "cpu", "reduce_bucket_size": 2**22}
        config = self.common_config() | {"sequence_parallel_size": ranks, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=groups)[0]

    def batch(self, step: int) -> dict[str, torch.Tensor]:
        tokens = super().batch(step)["input_ids"]
        labels = pad(tokens[:, 1:], (0, 1), value=-100)
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        wholes = {"input_ids": tokens, "position_ids": positions, "labels": labels, "shift_labels": labels}
        return {
            name: whole.chunk(self.rank.world_size, 1)[self.rank.index].contiguous() for name, whole in wholes.items()
        }

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return a loss whose mean over the ranks is the batch's."""
        targets = self.workload.rows * (self.workload.length - 1)
        return self.model(**batch, num_items_in_batch=targets).loss * self.rank.world_size

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss / self.rank.world_size)  # the engine sums over the group
