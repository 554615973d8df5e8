"""Small models that mix positions in many ways, and batches for them."""

import math

import torch
from torch import nn
from torch.nn import functional

from tests import models

WIDTH = 24


def _distance(ids):
    positions = torch.arange(ids.shape[1], device=ids.device)
    return positions[:, None] - positions


def _as_lowest(shown):
    return torch.zeros(shown.shape, device=shown.device).masked_fill(~shown, torch.finfo(torch.float32).min)


def _documents(ids):
    numbers = (ids % 5 == 0).cumsum(1)
    return (numbers[:, :, None] == numbers[:, None, :]).unsqueeze(1)


def _left_padding(ids):
    return ((ids % 3 == 0).cumsum(1) > 0)[:, None, None, :]


def _with_sinks(ids):
    shown = (_distance(ids) >= 0) & (_distance(ids) < 3)
    shown[:, 0] = True
    shown[-2:] = True
    return shown


def _merged(ids):
    """As `nn.MultiheadAttention` adds its masks."""
    rows, length = ids.shape
    padding = _as_lowest(ids % 4 > 0).clamp(min=-9).view(rows, 1, 1, length).expand(-1, 6, -1, -1).flatten(0, 1)
    return (_as_lowest(_distance(ids) >= 0) + padding).view(rows, 6, length, length)


#: The options of `scaled_dot_product_attention`, from the tokens.
MASKS = {
    "causal": lambda ids: dict(is_causal=True),
    "bidirectional": lambda ids: {},
    "window": lambda ids: dict(attn_mask=(_distance(ids) >= 0) & (_distance(ids) < 3)),
    "packed": lambda ids: dict(attn_mask=_documents(ids) & (_distance(ids) >= 0)),
    "left padding": lambda ids: dict(attn_mask=_left_padding(ids) & (_distance(ids) >= 0)),
    "holes": lambda ids: dict(
        attn_mask=_as_lowest(((ids % 4 > 0) | (torch.ones_like(ids).cumsum(1) == 1))[:, None, None, :])
    ),
    "triangle": lambda ids: dict(
        attn_mask=_left_padding(ids) & ids.new_ones(ids.shape[1], ids.shape[1]).bool().tril(1)
    ),
    "sinks": lambda ids: dict(attn_mask=_with_sinks(ids)),
    "diagonal": lambda ids: dict(attn_mask=_left_padding(ids) | torch.eye(ids.shape[1], device=ids.device).bool()),
    "merged": lambda ids: dict(attn_mask=_merged(ids)),
    "slopes": lambda ids: dict(
        attn_mask=-_distance(ids).abs() * torch.linspace(0.1, 1, 6).to(ids.device).view(1, 6, 1, 1)
    ),
}


class Attention(nn.Module):
    """Six heads. Key heads are repeated by hand, unless `grouped` leaves that to torch."""

    def __init__(self, mask="causal", key_heads=2, grouped=False, dropout=0.0):
        super().__init__()
        self.mask, self.key_heads, self.grouped, self.dropout = mask, key_heads, grouped, dropout
        self.query, self.out = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.key, self.value = (nn.Linear(WIDTH, 8 * key_heads, bias=False) for _ in range(2))

    def forward(self, x, ids):
        query, key, value = (
            each(x).unflatten(2, (-1, 8)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        if not self.grouped:
            key, value = (each.repeat_interleave(6 // self.key_heads, dim=1) for each in (key, value))
        return self.out(self.attend(query, key, value, ids).transpose(1, 2).flatten(2))

    def attend(self, query, key, value, ids):
        options = MASKS[self.mask](ids) | dict(enable_gqa=self.grouped, dropout_p=self.dropout)
        return functional.scaled_dot_product_attention(query, key, value, **options)


class SoftCapped(Attention):
    def attend(self, query, key, value, ids):
        scores = 2 * torch.tanh(query @ key.transpose(2, 3) / 2)
        return (
            scores.masked_fill(ids.new_ones(ids.shape[1], ids.shape[1]).triu(1).bool(), -math.inf).softmax(-1) @ value
        )


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)

    def forward(self, x, ids):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mixer, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            mixer,
            nn.Linear(WIDTH, 30),
            nn.Linear(30, WIDTH),
        )

    def forward(self, x, ids):
        x = x + self.mixer(self.norm(x), ids)
        return x + self.down(self.up(x).tanh())


class Decoder(nn.Module):
    """Quick to trace: learned positions, a block for each mixer, and a loss on shifted logits."""

    def __init__(self, *mixers, vocabulary=models.VOCABULARY, positions=40):
        super().__init__()
        self.table, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(positions, WIDTH)
        self.blocks, self.head = nn.ModuleList(map(Block, mixers)), nn.Linear(WIDTH, vocabulary)

    def forward(self, input_ids, labels):
        x = self.table(input_ids) + self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
        for block in self.blocks:
            x = block(x, input_ids)
        logits = self.head(x)
        return dict(loss=functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits=logits)


def attending(*masks, **options):
    return Decoder(*(Attention(mask) for mask in masks or ["causal"]), **options)


def packed_tokens(step, rank, rows=2, length=8):
    """Documents of several lengths, which transformers tells apart by their positions."""
    batch = models.tokens(step, rank, rows, length)
    starts = (batch["input_ids"] % max(2, length // 4) == 0) * torch.arange(length)
    return batch | dict(position_ids=torch.arange(length) - starts.cummax(1).values)


def lengths_of(batches, lengths=(9, 3, 14)):
    """Batches whose lengths change with the step, and differ between groups."""
    return lambda step, index: batches(step, index, rows=2 + step % 2, length=lengths[(step + index) % len(lengths)])


def fed(batches, strategy):
    """The batch of each rank, given that of each index."""
    return lambda step, rank: batches(step, rank // (strategy["context"] * strategy.get("tensor", 1)))
