"""Small models with wide heads, and limits small enough for those to run in chunks."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from autopar.ir.loops import loops_in
from autopar.passes.graph import chunks

WIDTH, CLASSES = 6, 23


@contextlib.contextmanager
def small_chunks(tokens=4):
    limits = dict(HOST_TOKENS=tokens, DEVICE_TOKENS=tokens, HOST_ELEMENTS=1, DEVICE_ELEMENTS=1, ALWAYS_WIDTH=1)
    with mock.patch.multiple(chunks, **limits):
        yield


def products_in_loops(plan):
    """How many matrix products each of a plan's loops has."""
    names = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.autopar.add_product_)
    bodies = (loop.body for loop in loops_in(plan.trace.graph))
    return [sum(getattr(node.target, "overloadpacket", None) in names for node in body.nodes) for body in bodies]


def _flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES).float(), labels.reshape(-1), **options)


def _picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


def _by_hand(logits, labels):
    shifted = logits - logits.max(-1, keepdim=True).values.detach()
    probabilities = shifted.exp() / shifted.exp().sum(-1, keepdim=True)
    rows = torch.arange(logits.shape[0] * logits.shape[1])
    return -probabilities.view(-1, CLASSES)[rows, labels.view_as(rows).clamp(min=0)].log().mean()


def _masked(logits, labels):
    mask = (labels.view(-1) > 4).float()
    return (_flat(logits, labels, reduction="none") * mask).sum() / mask.sum()


#: Losses of the logits and the labels, and the products in each loop. Three in one are no more than without chunks.
LOSSES = {
    "plain": (_flat, [3]),
    "shifted": (lambda z, y: _flat(z[..., :-1, :].contiguous(), y[..., 1:]), [3]),
    "last tokens": (lambda z, y: _flat(z[:, -3:], y[:, -3:], reduction="sum") / 7, [3]),
    "all but a row": (lambda z, y: _flat(z[1:], y[1:]), [3]),
    "smoothed and capped": (lambda z, y: _flat(2 * torch.tanh(z / 2)[:, 1:], y[:, 1:], label_smoothing=0.2), [3]),
    "weighted": (lambda z, y: _flat(z, y, weight=torch.linspace(1, 3, CLASSES)), [3]),
    "classes second": (lambda z, y: F.cross_entropy(z.transpose(1, 2), y), [3]),
    "length first": (lambda z, y: _flat(z.transpose(0, 1), y.t()), []),
    "z-loss": (lambda z, y: _flat(z, y) + 0.1 * z.logsumexp(-1).square().mean(), [3]),
    "mean square": (lambda z, y: _flat(z[:, 1:], y[:, 1:]) + z[:, 1:].square().mean(), [3]),
    "perplexity": (lambda z, y: _flat(z, y).exp() / 20, [3]),
    "masked": (_masked, [3]),
    "binary": (lambda z, y: F.binary_cross_entropy_with_logits(z, (z > y[..., None] / 9).float()), [3]),
    "squared": (lambda z, y: F.mse_loss(z, (y[..., None] / 99).expand_as(z)), [3]),
    "normalised": (lambda z, y: F.group_norm(z.flatten(0, 1), 1).relu().mean(), []),
    "by hand": (_by_hand, [3]),
    "for each sequence": (lambda z, y: -F.logsigmoid(_picked(z, y).sum(1) / 9).mean(), [1, 3]),
    "across tokens": (lambda z, y: _flat(z - z.mean(1, keepdim=True), y), []),
}


class Tagger(nn.Module):
    def __init__(self, loss=_flat, tied=False):
        super().__init__()
        self.embedding, self.loss = nn.Embedding(CLASSES, WIDTH), loss
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels):
        logits = self.head(self.layers[1](self.layers[0](self.embedding(tokens))))
        return dict(loss=self.loss(logits, labels), logits=logits)


def batches(step, rank):
    """Shapes change with the step and the rank, and a third of the labels are ignored."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    tokens, labels = torch.randint(CLASSES, (2, 3 + step % 2, 7 + 2 * step + rank), generator=generator)
    return dict(tokens=tokens, labels=labels.masked_fill(labels % 3 == 0, -100))
