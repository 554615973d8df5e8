"""The splits that are found in a model's graph, and that members who follow them compute what the model does."""

import fnmatch
import math

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from autopar.analysis.splitting.placements import GraphPlacements
from autopar.analysis.splitting.weights import choose_splits
from autopar.analysis.tokens import shape_of
from autopar.ir import Role
from autopar.ir.cuts import Cut, Segment, Split
from tests import models

from .members import captured, check_against_eager, indices

HIDDEN = 48


class NanoGpt(nn.Module):
    """One layer, with a fused projection, attention written out by hand, and a tied head."""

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
        return functional.cross_entropy(
            functional.linear(self.norm(x), self.table.weight).flatten(0, 1), labels.flatten()
        )


def decoder(family, heads=4, key_heads=2, **more):
    sizes = dict(vocab_size=models.VOCABULARY, hidden_size=HIDDEN, intermediate_size=50, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=heads, num_key_value_heads=key_heads, head_dim=HIDDEN // heads, use_cache=False)
    config = hf.AutoConfig.for_model(family, **sizes | dict(pad_token_id=0, bos_token_id=0, eos_token_id=0) | more)
    return hf.AutoModelForCausalLM.from_config(config)


def with_lora():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(decoder("llama"), config).base_model.model


def t5():
    model = models.t5()
    model.config.use_cache = model.decoder.config.use_cache = False
    return model


def _whole_matrices(model, splits):
    return {name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.dim() == 2} - {
        name.rpartition(".")[0] for name in splits
    }


def _hidden_states_sent(trace, splits, width):
    """How many tensors travel that hold a vector of the model's width for each token."""
    gradients = {node for key, node in trace.results.items() if key.role is Role.GRADIENT}
    travelling = [node for node in GraphPlacements(trace, splits).travelling if node not in gradients]
    return sum(shape_of(node)[-1] == width for node in travelling)


ENDS = {"model.embed_tokens", "lm_head"}
KEYS_AND_VALUES = {f"model.layers.0.self_attn.{name}_proj" for name in "kv"}

#: The model, its batch, the members, the matrices that stay whole, and how many hidden states travel.
CASES = {
    "llama": (lambda: decoder("llama", num_hidden_layers=2), models.tokens, 2, ENDS, 8),
    "three ranks": (lambda: decoder("llama", 6, 3), models.padded_tokens, 3, ENDS, 4),
    "uneven heads": (lambda: decoder("llama", 4, 4, attention_bias=True, mlp_bias=True), models.tokens, 3, ENDS, 4),
    "few key heads": (lambda: decoder("llama"), models.padded_tokens, 4, ENDS | KEYS_AND_VALUES, 4),
    "one key head": (lambda: decoder("llama", key_heads=1), models.tokens, 2, ENDS | KEYS_AND_VALUES, 4),
    "norm of each head": (lambda: decoder("qwen3"), models.tokens, 2, ENDS, 4),
    "norm over all heads": (lambda: decoder("olmo2", 3, 3), models.tokens, 2, ENDS, 4),
    "fused by slices": (lambda: decoder("phi3"), models.tokens, 2, ENDS, 4),
    "gpt2": (lambda: models.gpt2(use_cache=False), models.tokens, 2, {"transformer.wte", "transformer.wpe"}, 8),
    "nanogpt": (NanoGpt, models.tokens, 4, {"table"}, 4),
    "nanogpt, uneven": (NanoGpt, models.tokens, 3, {"table"}, 4),
    "vit": (models.vit, models.images, 2, {"classifier"}, 8),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_is_split_for_four_sums_and_computes_the_same(case):
    build, batch_of, members, whole, sent = CASES[case]
    torch.manual_seed(0)
    model, batch = build(), batch_of(0, 0)
    for weight in model.parameters():
        if weight.dim() == 1:  # a bias of zeros could be added twice unnoticed
            weight.data += torch.randn_like(weight) / 10
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, members).splits
    assert _whole_matrices(model, splits) == whole
    assert _hidden_states_sent(capture.trace, splits, 32 if case in ("gpt2", "vit") else HIDDEN) == sent
    check_against_eager(model, batch, capture, splits, members)


def test_an_encoder_and_a_decoder_are_split():
    torch.manual_seed(0)
    model, batch = t5(), models.tokens(0, 0)
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 2).splits
    assert _whole_matrices(model, splits) == {"shared"}
    check_against_eager(model, batch, capture, splits, 2)


@pytest.mark.parametrize(("family", "dims"), [("mixtral", (1, 2)), ("gpt_oss", (2, 1))], ids=["halves", "alternating"])
def test_experts_with_a_fused_gate_are_split_by_width(family, dims):
    torch.manual_seed(0)
    model, batch = (
        decoder(family, intermediate_size=40, num_local_experts=3, num_experts_per_tok=2),
        models.tokens(0, 0),
    )
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 2).splits
    assert tuple(splits[f"model.layers.0.mlp.experts.{name}_proj"].dim for name in ("gate_up", "down")) == dims
    check_against_eager(model, batch, capture, splits, 2)


def test_adapters_are_split_beside_their_layers_and_send_no_hidden_state():
    torch.manual_seed(0)
    model, batch = with_lora(), models.tokens(0, 0)
    model.model.embed_tokens.requires_grad_()
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 2).splits
    adapters = {tuple(name.split(".")[-4:-2]): split.dim for name, split in splits.items() if "lora" in name}
    by_output = {(f"{name}_proj", "lora_B"): 0 for name in ("q", "k", "v", "gate", "up")}
    assert adapters == by_output | {("o_proj", "lora_A"): 1, ("down_proj", "lora_A"): 1}
    assert _hidden_states_sent(capture.trace, splits, HIDDEN) == 4
    check_against_eager(model, batch, capture, splits, 2)


def test_each_part_of_a_fused_weight_is_cut_by_itself():
    splits = choose_splits(captured(decoder("phi3"), models.tokens(0, 0)).trace, 2).splits
    dim, cut = splits["model.layers.0.self_attn.qkv_proj.weight"]
    assert (dim, indices(cut, 1).tolist()) == (0, [*range(24, 48), *range(60, 72), *range(84, 96)])
    dim, cut = splits["model.layers.0.mlp.gate_up_proj.weight"]
    assert (dim, indices(cut, 1).tolist()) == (0, [*range(25, 50), *range(75, 100)])


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "starcoder2"])
def test_the_splits_are_those_that_transformers_lists_by_name(family):
    model = decoder(family)
    splits = choose_splits(captured(model, models.tokens(0, 0)).trace, 2).splits
    listed = {
        name: {"colwise": 0, "rowwise": 1}[style]
        for name, weight in model.named_parameters()
        for pattern, style in model.config.base_model_tp_plan.items()
        if fnmatch.fnmatch(name, f"model.{pattern}.weight")
    }
    assert len(listed) >= 6
    assert {name: split.dim for name, split in splits.items() if name.endswith("weight")} == listed


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda: decoder("llama"), models.padded_tokens(0, 0, 3, 7)),
        (lambda: decoder("llama"), models.padded_tokens(0, 0, 3, 520)),
        (lambda: models.gpt2(n_layer=1, use_cache=False), models.tokens(0, 0, 3, 7)),
        (lambda: NanoGpt(dropout=0.1), models.tokens(0, 0, 3, 7)),
    ],
    ids=["llama", "attention by blocks", "gpt2", "dropout"],
)
def test_symbolic_sizes_change_neither_the_splits_nor_what_travels(build, batch):
    model = build()
    traces = [captured(model, batch, symbolic).trace for symbolic in (False, True)]
    fixed, symbolic = (choose_splits(trace, 2).splits for trace in traces)
    assert fixed == symbolic
    assert [len(GraphPlacements(trace, fixed).travelling) for trace in traces] == [4, 4]


class Mlp(nn.Module):
    def __init__(self, between, width=12):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(16, width), between, nn.Linear(width, 16)

    def forward(self, x):
        return self.down(self.between(self.up(x)))


@pytest.mark.parametrize(
    ("between", "width", "reason"),
    [
        (lambda x: x.softmax(-1), 12, "aten._softmax.default needs the whole dimension"),
        (lambda x: x.renorm(2, 0, 1.0), 12, "no rule says how to split aten.renorm.default"),
        (lambda x: torch.cat([x[:, 5:], x[:, :5]], 1), 11, "slices across the members' parts"),
        (torch.tanh, 1, "its 1 outputs cannot be shared out among 2 ranks"),
    ],
)
def test_what_cannot_be_split_stays_whole_with_a_reason(between, width, reason):
    found = choose_splits(captured(Mlp(between, width), models.features(0, 0, width=16)).trace, 2)
    assert not found.splits
    assert reason in found.reasons["up.weight"]


@pytest.fixture(scope="module")
def nanogpt():
    torch.manual_seed(0)
    model, batch = NanoGpt(), models.tokens(0, 0)
    return model, batch, captured(model, batch)


@settings(max_examples=25)
@given(st.data(), st.integers(2, 3))
def test_any_splits_of_the_weights_compute_the_same(nanogpt, data, members):
    model, batch, capture = nanogpt
    splits = {}
    for name, weight in model.named_parameters():
        if (dim := data.draw(st.integers(-1, weight.dim() - 1))) >= 0:
            size = weight.shape[dim]
            shapes = [(outer, inner) for outer in (1, 3) for inner in (1, 12) if size % (outer * inner) == 0]
            segments = [Segment(outer, size // outer // inner, inner) for outer, inner in shapes]
            segment = data.draw(st.sampled_from([segment for segment in segments if segment.units >= members]))
            splits[name] = Split(dim, Cut.of([segment], members))
    torch.manual_seed(0)
    check_against_eager(model, batch, capture, splits, members)
