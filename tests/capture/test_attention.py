"""A constant mask that is causal, or hides nothing, leaves the graph. Any other stays."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import autopar
from autopar.capture import attention
from autopar.ir.aten import arguments
from tests import models
from tests.oracle import assert_equals_plain
from tests.ranks import on_ranks


def causal(x):
    positions = torch.arange(x.shape[2])
    return positions[None] <= positions[:, None]


def edited_through_a_view(x):
    mask = causal(x)
    mask[0].fill_(True)
    return mask


def last_row_differs(x):
    positions = torch.arange(x.shape[2])
    return causal(x) & ((positions[:, None] < x.shape[2] - 1) | (positions[None] > 0))


MASKS = {
    "comparison": (causal, "causal"),
    "expanded": (lambda x: causal(x).expand(x.shape[0], 1, -1, -1), "causal"),
    "triangle of -inf": (lambda x: x.new_full((6, 6), -math.inf).triu_(1), "causal"),
    "lowest number": (lambda x: torch.where(causal(x), torch.tensor(0.0), torch.finfo().min), "causal"),
    "ones": (lambda x: torch.ones_like(x[:, :, :1, :1], dtype=torch.bool), "open"),
    "zeros": (lambda x: torch.zeros(1, 6), "open"),
    "mild penalty": (lambda x: torch.where(causal(x), 0.0, -2.0), "kept"),
    "anticausal": (lambda x: causal(x).t(), "kept"),
    "last row differs": (last_row_differs, "kept"),
    "edited through a view": (edited_through_a_view, "kept"),
    "from the input": (lambda x: causal(x) | (x[..., :1] > 1), "kept"),
}


class Attention(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask, self.project = mask, nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.project(x)
        return functional.scaled_dot_product_attention(hidden, hidden, hidden, self.mask(x)).square().mean()


def heads(step, rank, length=6):
    return dict(x=torch.randn(2, 1, length, 4, generator=models.seeded(step, rank)))


def outcome(plan):
    given = next(arguments(node) for node in plan.trace.graph.nodes if "attention" in str(node.target))
    return "kept" if given["attn_mask"] is not None else "causal" if given["is_causal"] else "open"


@on_ranks(1)
def test_only_masks_that_change_nothing_are_dropped(rank):
    attention.BLOCK_ELEMENTS = 24  # in this rank's process; several blocks
    for name, (mask, expected) in MASKS.items():
        assert outcome(autopar.plan(Attention(mask), {}, heads(0, 0), 1)) == expected, name
        assert_equals_plain(rank, 1, lambda mask=mask: Attention(mask), heads, [{}], steps=2)


@pytest.mark.parametrize("use_cache", [True, False])
def test_nothing_of_a_llama_s_mask_is_left(use_cache):
    plan = autopar.plan(models.llama(num_hidden_layers=1, use_cache=use_cache), {}, models.tokens(0, 0), 1)
    assert outcome(plan) == "causal"
    assert all(getattr(node.meta.get("val"), "dtype", None) != torch.bool for node in plan.trace.graph.nodes)


def test_a_mask_of_symbolic_length_stays():
    assert outcome(autopar.plan(Attention(causal), {}, heads(0, 0), 1, symbolic=True)) == "kept"


def test_a_long_mask_is_never_made_whole(monkeypatch):
    monkeypatch.setattr(attention, "WHOLE_ELEMENTS", 1000)
    example = heads(0, 0, length=100)
    assert outcome(autopar.plan(Attention(causal), {}, example, 1)) == "causal"
    assert outcome(autopar.plan(Attention(lambda x: torch.ones(100, 100).tril().bool()), {}, example, 1)) == "kept"
