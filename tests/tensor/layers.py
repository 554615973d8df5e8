"""Small models with layers of each kind that can be split."""

import math

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from tests import models

HIDDEN = 48


class NanoGpt(nn.Module):
    """One layer, with a fused projection, attention written out by hand, and a tied head."""

    hidden_size = HIDDEN

    def __init__(self, heads=4, dropout=0.0):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.table, self.norm = nn.Embedding(models.VOCABULARY, HIDDEN), nn.LayerNorm(HIDDEN)
        self.a, self.b = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.c, self.d = nn.Linear(HIDDEN, 100), nn.Linear(100, HIDDEN)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, input_ids, labels):
        x = self.table(input_ids)
        rows, length, _ = x.shape
        parts = self.a(self.norm(x)).split(HIDDEN, dim=2)
        q, k, v = (part.view(rows, length, self.heads, -1).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).masked_fill(
            torch.ones(length, length).tril() == 0, -math.inf
        )
        x = x + self.drop(self.b((self.drop(scores.softmax(-1)) @ v).transpose(1, 2).reshape(x.shape)))
        x = x + self.drop(self.d(functional.gelu(self.c(self.norm(x)))))
        return self.loss(functional.linear(self.norm(x), self.table.weight), labels)

    def loss(self, logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def decoder(family, heads=4, key_heads=2, **more):
    sizes = dict(vocab_size=models.VOCABULARY, hidden_size=HIDDEN, intermediate_size=50, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=heads, num_key_value_heads=key_heads, head_dim=HIDDEN // heads, use_cache=False)
    config = hf.AutoConfig.for_model(family, **sizes | dict(pad_token_id=0, bos_token_id=0, eos_token_id=0) | more)
    return hf.AutoModelForCausalLM.from_config(config)


def with_lora():
    import peft  # the environments of other releases of torch lack it

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(decoder("llama"), config).base_model.model


def t5():
    model = models.t5()
    model.config.use_cache = model.decoder.config.use_cache = False
    return model


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * 21), nn.Linear(21, width)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.tanh() * value)


class Blocks(nn.Module):
    """Quick to trace: gated MLPs of an odd width, between a table and a head."""

    def __init__(self, depth=2, vocabulary=models.VOCABULARY, width=16):
        super().__init__()
        self.table, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, input_ids, labels):
        x = self.table(input_ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return dict(loss=functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits=logits, hidden=x)


def rows_of(step, rank, rows=4, length=3):
    return models.tokens(step, rank, rows, length)


def shapes_of(batches):
    """Batches whose shapes differ between steps and between ranks."""
    return lambda step, rank: batches(step, rank, rows=2 + (step + rank) % 3, length=(8, 5, 7)[(step + 2 * rank) % 3])


def both_kinds(strategies):
    return [strategy | dict(shared_batch=shared) for strategy in strategies for shared in (False, True)]


def fed(batches, strategy):
    """The batch of each rank, given that of each index."""
    sharers = strategy["tensor"] if strategy.get("shared_batch") else 1
    return lambda step, rank: batches(step, rank // sharers)
