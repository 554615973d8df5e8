"""torch.distributed.pipelining on a Llama that is split by hand: layers evenly, embedding first, head last."""

from functools import partial

import torch
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class

from . import BenchmarkError
from .trainers import Trainer

V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


class LlamaStage(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, index: int, count: int) -> None:
        super().__init__()
        body = model.model
        mine = torch.arange(len(body.layers)).tensor_split(count)[index].tolist()
        self.embedding = body.embed_tokens if index == 0 else torch.nn.Identity()
        self.rotary = body.rotary_emb
        self.layers = torch.nn.ModuleList(body.layers[layer] for layer in mine)
        self.head = torch.nn.Sequential(body.norm, model.lm_head) if index == count - 1 else torch.nn.Identity()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)  # with no mask, attention is causal
        return self.head(hidden)


class Pipelining(Trainer):
    def distribute(self, model: torch.nn.Module, schedule: str, microbatches: int) -> torch.nn.Module:
        if self.workload.family != "llama":
            raise BenchmarkError("Only Llama is split by hand for torch's pipelines. Choose a Llama workload.")
        kind, rank, ranks = get_schedule_class(schedule), self.rank.index, self.rank.world_size
        self.sharing = ranks
        single = issubclass(kind, PipelineScheduleSingle)
        indices = [rank] if single else [rank, 2 * ranks - 1 - rank if schedule in V_SHAPED else ranks + rank]
        count, device = ranks * len(indices), torch.device(self.rank.device)
        self.stages = [PipelineStage(LlamaStage(model, index, count), index, count, device) for index in indices]
        loss = partial(model.loss_function, vocab_size=model.config.vocab_size)
        self.schedule = kind(self.stages[0] if single else self.stages, microbatches, loss_fn=loss)
        return torch.nn.ModuleList(stage.submod for stage in self.stages)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor | None:
        inputs = [batch["input_ids"]] if self.stages[0].is_first else []
        target = batch["labels"] if self.stages[-1].is_last else None
        losses: list[torch.Tensor] = []
        with self.autocast():
            self.schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        return torch.stack(losses).detach().mean() if losses else None

    def backward(self, loss: torch.Tensor | None) -> None:
        """The schedule has run it."""
