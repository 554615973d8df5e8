"""The splits that are found in a model's graph, and that members who follow them compute what the model does."""

import fnmatch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from autopar.analysis.splitting.weights import choose_splits
from autopar.ir import Partial, Replicate
from autopar.ir.cuts import Cut, Segment, Split
from tests import models

from .layers import HIDDEN, NanoGpt, decoder, t5, with_lora
from .members import captured, check_against_eager, indices, trace_of, transfers


def _whole_matrices(model, splits):
    return {name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.dim() == 2} - {
        name.rpartition(".")[0] for name in splits
    }


def _sums_sent(capture, splits, members, width):
    """The traffic in tensors with a vector of the model's width for each token, in all-reduces of one."""
    found = []
    for shared in (True, False):
        moved = [each for each in transfers(trace_of(capture, splits, members, shared=shared)) if each.divisor == 1]
        hidden = [each for each in moved if each.shape[-1:] == (width,) and len(each.shape) > 1]
        found.append(sum(1 if (each.source, each.target) == (Partial(), Replicate()) else 0.5 for each in hidden))
    return max(found)


BERT_ENDS = {f"bert.embeddings.{name}_embeddings" for name in ("position", "token_type")} | {
    "cls.predictions.transform.dense"
}
KEYS_AND_VALUES = {f"model.layers.0.self_attn.{name}_proj" for name in "kv"}

#: The model, its batch, the members, the matrices that stay whole, and the sums that travel: four for a layer, and
#: one each for the embedding and the head. ViT gathers all tokens to pick the first.
CASES = {
    "llama": (lambda: decoder("llama", num_hidden_layers=2), models.tokens, 2, set(), 10),
    "three ranks": (lambda: decoder("llama", 6, 3), models.padded_tokens, 3, set(), 6),
    "uneven heads": (lambda: decoder("llama", 4, 4, attention_bias=True, mlp_bias=True), models.tokens, 3, set(), 6),
    "few key heads": (lambda: decoder("llama"), models.padded_tokens, 4, KEYS_AND_VALUES, 6),
    "one key head": (lambda: decoder("llama", key_heads=1), models.tokens, 2, KEYS_AND_VALUES, 6),
    "norm of each head": (lambda: decoder("qwen3"), models.tokens, 2, set(), 6),
    "fused by slices": (lambda: decoder("phi3"), models.tokens, 2, set(), 6),
    "gpt2": (lambda: models.gpt2(use_cache=False), models.tokens, 2, {"transformer.wpe"}, 10),
    "nanogpt": (NanoGpt, models.tokens, 4, set(), 6),
    "nanogpt, uneven": (NanoGpt, models.tokens, 3, set(), 6),
    "norms after the sums": (models.bert, models.padded_tokens, 2, BERT_ENDS, 10),
    "vit": (models.vit, models.images, 2, {"classifier"}, 8.5),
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
    assert _sums_sent(capture, splits, members, getattr(model, "config", model).hidden_size) == sent
    check_against_eager(model, batch, capture, splits, members)


def test_a_norm_over_all_heads_sums_only_its_statistics():
    torch.manual_seed(0)
    model, batch = decoder("olmo2", 3, 3), models.tokens(0, 0)
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 2).splits
    assert not _whole_matrices(model, splits)
    assert _sums_sent(capture, splits, 2, HIDDEN) == 6
    check_against_eager(model, batch, capture, splits, 2)


class ShortConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 20), nn.Linear(20, 16)
        self.mix = nn.Conv1d(10, 10 * 2, 3, padding=2, groups=10)

    def forward(self, x):
        gate, value = self.up(x[None]).chunk(2, -1)
        return self.down(self.mix((gate * value).transpose(1, 2))[..., : len(x)].transpose(1, 2))


def test_a_convolution_is_split_by_its_groups_of_channels():
    torch.manual_seed(0)
    model, batch = ShortConvolution(), models.features(0, 0, width=16)
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 3).splits
    assert splits.keys() == dict(model.named_parameters()).keys() - {"down.bias"}
    check_against_eager(model, batch, capture, splits, 3)


class Scored(NanoGpt):
    def __init__(self, score):
        super().__init__()
        self.score = score

    def loss(self, logits, labels):
        return self.score(logits, labels)


def _flat(**options):
    return lambda logits, labels: functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


#: Each loss, and whether the members must gather a tensor as wide as the vocabulary for it.
LOSSES = {
    "sum": (_flat(reduction="sum", ignore_index=3), False),
    "each token": (_flat(reduction="none"), False),
    "smoothed": (_flat(label_smoothing=0.1), False),
    "z-loss": (lambda logits, labels: _flat()(logits, labels) + logits.logsumexp(-1).square().mean(), False),
    "soft cap": (lambda logits, labels: _flat()((logits / 3).tanh() * 3, labels), False),
    "shifted": (lambda logits, labels: _flat()(logits[:, :-1], labels[:, 1:]), False),
    "entropy": (lambda logits, labels: ((scores := logits.log_softmax(-1)).exp() * scores).sum(-1).mean(), False),
    "weighted": (_flat(weight=torch.linspace(1, 2, models.VOCABULARY)), True),
    "classes second": (lambda logits, labels: functional.cross_entropy(logits.transpose(1, 2), labels), True),
    "gathered": (lambda logits, labels: logits.log_softmax(-1).gather(-1, labels[..., None]).sum(1), True),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_over_a_split_vocabulary_computes_the_same(loss):
    torch.manual_seed(0)
    score, gathers = LOSSES[loss]
    model, batch = Scored(score), models.tokens(0, 0)
    batch["labels"] = batch["labels"].clone()
    batch["labels"][0, 2] = 3
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 3).splits
    assert any(models.VOCABULARY in each.shape for each in transfers(trace_of(capture, splits, 3))) <= gathers
    check_against_eager(model, batch, capture, splits, 3)


@pytest.mark.parametrize(("rows", "length"), [(2, 2), (3, 5), (5, 7)])
def test_one_symbolic_trace_shares_out_any_number_of_tokens(symbolic_llama, rows, length):
    model, capture = symbolic_llama
    splits = choose_splits(capture.trace, 3).splits
    check_against_eager(model, models.tokens(0, 0, rows, length), capture, splits, 3)


@pytest.fixture(scope="module")
def symbolic_llama():
    torch.manual_seed(0)
    model = decoder("llama", 6, 3)
    return model, captured(model, models.tokens(0, 0, 3, 7), symbolic=True)


def test_an_encoder_and_a_decoder_are_split():
    torch.manual_seed(0)
    model, batch = t5(), models.tokens(0, 0)
    capture = captured(model, batch)
    splits = choose_splits(capture.trace, 2).splits
    assert _whole_matrices(model, splits) == set()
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
    assert _sums_sent(capture, splits, 2, HIDDEN) == 6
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
    assert {
        name: split.dim for name, split in splits.items() if ".layers." in name and name.endswith("weight")
    } == listed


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
    captures = [captured(model, batch, symbolic) for symbolic in (False, True)]
    fixed, symbolic = (choose_splits(capture.trace, 2).splits for capture in captures)
    assert fixed == symbolic
    width = getattr(model, "config", model).hidden_size
    assert _sums_sent(captures[0], fixed, 2, width) == _sums_sent(captures[1], fixed, 2, width) <= 6.5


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


@pytest.mark.slow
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
