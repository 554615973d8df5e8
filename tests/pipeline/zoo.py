"""Small models that put a pipeline to the test, and their batches."""

import torch
from torch import nn
from torch.nn import functional

from tests.models import VOCABULARY, seeded


class Layer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, hidden, mask=None):
        update = self.linear(hidden).tanh()
        return hidden + (update if mask is None else update * mask)


class Tokens(nn.Module):
    """A head tied to the embedding, a skip over all layers, a layer called twice, and a mask that every layer reads."""

    def __init__(self, layers=6):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, ids, labels):
        mask = (ids % 5 != 0).unsqueeze(-1)
        hidden = first = self.layers[0](self.embedding(ids), mask)
        for layer in [*self.layers[1:], self.layers[1]]:
            hidden = layer(hidden, mask)
        logits = self.head(hidden + first)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits, "hits": (logits.argmax(-1) == labels).sum()}


def tokens(step, rank, rows=5, length=6):
    """The last two rows, which are a microbatch of their own, have only ignored labels."""
    ids = torch.randint(VOCABULARY, (rows, length), generator=seeded(step, rank))
    labels = ids.roll(1, 1)
    labels[3:], labels[0, : 1 + rank] = -100, -100
    return dict(ids=ids, labels=labels)


class Stack(nn.Module):
    """Returns `loss(self, hidden, y)`. `middle` runs after the second of four layers."""

    def __init__(self, loss=None, middle=nn.Identity):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer(), middle(), Layer(), Layer()])
        self.loss = loss or (lambda model, hidden, y: functional.mse_loss(hidden, y))

    def forward(self, x, y):
        for layer in self.layers:
            x = layer(x)
        return self.loss(self, x, y)


def pairs(step, rank, rows=5):
    x, y = torch.randn(2, rows, 8, generator=seeded(step, rank))
    return dict(x=x, y=y)
