"""A model that is nothing but small parameters, so that what each one costs shows."""

from typing import NamedTuple

import torch
from torch import nn


class Output(NamedTuple):
    loss: torch.Tensor


class Linears(nn.Module):
    _no_split_modules = ("Sequential",)

    def __init__(self, vocab_size: int, width: int, blocks: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))) for _ in range(blocks)
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Output:
        hidden = self.embedding(input_ids.flatten())
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return Output(nn.functional.cross_entropy(self.head(hidden), labels.flatten()))
