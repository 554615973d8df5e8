"""A mask that no input affects and that is causal, or hides nothing, leaves the graph. Any other stays."""

import math

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autopar
from autopar.capture import Call, Captures, Settings
from autopar.capture.tracing import masks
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


def window(x):
    positions = torch.arange(x.shape[2])
    return causal(x) & (positions[:, None] - positions[None] < 7)


def first_rows_alone(x):
    """Causal for the first three sequences of a batch, and open for any more."""
    return causal(x) | (torch.arange(x.shape[0]).view(-1, 1, 1, 1) > 2)


MASKS = {
    "comparison": (causal, "causal"),
    "expanded": (lambda x: causal(x).expand(x.shape[0], 1, -1, -1), "causal"),
    "triangle of -inf": (lambda x: x.new_full((x.shape[2], x.shape[2]), -math.inf).triu_(1), "causal"),
    "lowest number": (lambda x: torch.where(causal(x), torch.tensor(0.0), torch.finfo().min), "causal"),
    "ones": (lambda x: torch.ones_like(x[:, :, :1, :1], dtype=torch.bool), "open"),
    "zeros": (lambda x: torch.zeros(1, x.shape[2]), "open"),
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


def heads(step, rank, length=6, rows=2):
    return dict(x=torch.randn(rows, 1, length, 4, generator=models.seeded(step, rank)))


def outcome(plan):
    given = next(arguments(node) for node in plan.trace.graph.nodes if "dot_product" in str(node.target))
    return "kept" if given["attn_mask"] is not None else "causal" if given["is_causal"] else "open"


@pytest.mark.slow
@on_ranks(1)
def test_only_masks_that_change_nothing_are_dropped(rank):
    masks.BLOCK_ELEMENTS = 24  # in this rank's process; several blocks
    for name, (mask, expected) in MASKS.items():
        for symbolic in (False, True):
            assert outcome(autopar.plan(Attention(mask), {}, heads(0, 0), 1, symbolic=symbolic)) == expected, name
        assert_equals_plain(rank, 1, lambda mask=mask: Attention(mask), heads, [{}], steps=2)


@pytest.mark.parametrize(("use_cache", "symbolic"), [(True, False), (False, False), (False, True)])
def test_nothing_of_a_llama_s_mask_is_left(use_cache, symbolic):
    model = models.llama(num_hidden_layers=1, use_cache=use_cache)
    plan = autopar.plan(model, {}, models.tokens(0, 0), 1, symbolic=symbolic)
    assert outcome(plan) == "causal"
    assert all(getattr(node.meta.get("val"), "dtype", None) != torch.bool for node in plan.trace.graph.nodes)


def test_a_dump_says_where_a_mask_was_dropped(tmp_path):
    autopar.plan(nn.Sequential(Attention(causal)), {}, heads(0, 0)["x"], 1, dump=tmp_path)
    assert "# simplify_masks: in 0, is_causal replaces a causal mask" in (tmp_path / "00-capture.txt").read_text()


@pytest.mark.parametrize("extra", ["attention_mask", "position_ids"])
def test_padding_and_packing_keep_a_llama_s_mask(extra):
    batch = models.tokens(0, 0)
    rows, length = batch["input_ids"].shape
    harmless = torch.ones(length, dtype=torch.long) if extra == "attention_mask" else torch.arange(length)
    model = models.llama(num_hidden_layers=1, use_cache=False)
    assert outcome(autopar.plan(model, {}, batch | {extra: harmless.repeat(rows, 1)}, 1)) == "kept"


#: Rows and length. The third still fits the second's trace, and the fourth does not.
GROWING = {window: [(2, 4), (2, 5), (3, 7), (2, 8)], first_rows_alone: [(2, 4), (2, 5), (3, 7), (4, 7)]}


@pytest.mark.parametrize("mask", GROWING)
def test_a_mask_comes_back_at_the_first_size_at_which_it_matters(mask):
    model = Attention(mask)
    parameters = dict(model.named_parameters())
    captures = Captures(Settings(model, model.forward, parameters, torch.device("cpu")))
    calls = [Call.of((), heads(0, 0, length, rows), parameters, "cpu") for rows, length in GROWING[mask]]
    assert [outcome(captures.get(call)[0]) for call in calls] == ["causal", "causal", "causal", "kept"]
    assert len(captures.reasons) == 3
    assert "mask is no longer causal" in captures.reasons[-1]


@pytest.mark.slow
@on_ranks(1)
def test_training_is_right_on_both_sides_of_that_size(rank):
    for mask, shapes in GROWING.items():

        def batches(step, rank, shapes=shapes):
            return heads(step, rank, shapes[step][1], shapes[step][0])

        assert_equals_plain(rank, 1, lambda mask=mask: Attention(mask), batches, [{}], steps=4)


def test_a_long_mask_is_never_made_whole(monkeypatch):
    monkeypatch.setattr(masks, "WHOLE_ELEMENTS", 1000)
    example = heads(0, 0, length=100)
    assert outcome(autopar.plan(Attention(causal), {}, example, 1)) == "causal"
    assert outcome(autopar.plan(Attention(lambda x: torch.ones(100, 100).tril().bool()), {}, example, 1)) == "kept"


def windowed_mistral():
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2, vocab_size=32)
    return hf.MistralForCausalLM(hf.MistralConfig(num_hidden_layers=2, sliding_window=7, use_cache=False, **sizes))


def growing_tokens(step, rank):
    ids = torch.randint(32, (4, [6, 5, 7, 9][step]), generator=models.seeded(step, 0))
    return dict(input_ids=ids, labels=ids)


@pytest.mark.slow
@on_ranks(2)
def test_a_pipeline_drops_a_mask_until_sequences_outgrow_its_window(rank):
    strategy = dict(pipeline=2, microbatches=2)
    assert outcome(autopar.plan(windowed_mistral(), strategy, growing_tokens(0, 0), 2)) == "causal"
    assert_equals_plain(rank, 2, windowed_mistral, growing_tokens, [strategy], steps=4)
