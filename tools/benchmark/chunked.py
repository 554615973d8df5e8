"""A causal model as people rewrite it to save memory: around torch's chunked `linear_cross_entropy`."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


class _Head(nn.Module):
    def __init__(self, weight: nn.Parameter, chunk: int) -> None:
        super().__init__()
        self.weight = weight
        # A negative size leaves the choice to torch.
        sizes = {"batch_chunk_size": chunk, "chunking_method": None} if chunk > 0 else {}
        self.options = nn.LinearCrossEntropyOptions(**sizes)

    def forward(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.linear_cross_entropy(hidden, self.weight, targets, options=self.options)


class WithChunkedLoss(nn.Module):
    def __init__(self, model: nn.Module, chunk: int) -> None:
        super().__init__()
        self.decoder, self.head = model.base_model, _Head(model.get_output_embeddings().weight, chunk)
        self._no_split_modules = model._no_split_modules

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> SimpleNamespace:
        hidden = self.decoder(input_ids=input_ids).last_hidden_state
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        return SimpleNamespace(loss=self.head(hidden.flatten(0, 1), targets.flatten()))
