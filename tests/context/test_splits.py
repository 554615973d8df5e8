"""The trace of a context group computes what the model does, and sends no more than it must."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

import autopar
from autopar.analysis.tokens import shape_of
from autopar.ir.aten import origin_of
from autopar.ir.deals import Dealt
from autopar.ir.redistribution import redistribution_of
from tests import models
from tests.tensor.layers import NanoGpt, decoder, t5
from tests.tensor.members import captured, transfers

from .members import check_against_eager, trace_of
from .sequences import MASKS, Attention, Convolution, Decoder, Function, SoftCapped, attending, packed_tokens


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, batches, groups, lengths=(11,), symbolic=False, **fields):
    """Returns the last trace."""
    capture = captured(model, batches(0, 0, length=lengths[0]), symbolic)
    for members in groups:
        trace = trace_of(capture, members, **fields)
        for length in lengths:
            check_against_eager(model, batches(length, 0, length=length), capture, trace, members)
    return trace


def squares(trace, length):
    """The tensors with two dimensions of the sequence's length."""
    tensors = (node for node in trace.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    return [node for node in tensors if shape_of(node).count(length) > 1]


@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_each_mask_holds_and_is_never_built(exchange):
    trace = check(attending(*MASKS), models.tokens, (2, 3, 8), context_exchange=exchange)
    assert not squares(trace, 11)


class Attending(Attention):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend


def test_a_mask_that_must_be_built_is_named():
    mixer = Attending(
        lambda *qkv: attention(*qkv[:3], attn_mask=(qkv[3][:, None, None] < qkv[3][:, None, :, None]).flip(2))
    )
    trace = check(Decoder(mixer), models.tokens, [2])
    assert ("blocks.0.mixer", "builds its whole mask, since aten.flip.default is not pointwise") in trace.mixing


@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_two_calls_on_the_same_operands_keep_their_own_options(exchange):
    def both(query, key, value, ids):
        return attention(query, key, value, is_causal=True) + attention(
            query, key, value, scale=2, **MASKS["window"](ids)
        )

    check(Decoder(Attending(both)), models.tokens, [2], context_exchange=exchange)


def test_keys_that_are_rounded_after_their_repeat_stay_rounded():
    def rounded(query, key, value, ids):
        return attention(query, *(each.detach().to(torch.float8_e4m3fn).float() for each in (key, value)))

    check(Decoder(Attending(rounded)), models.tokens, [2])


def test_no_fused_kernel_gets_a_member_without_positions():
    def axial(query, key, value, ids):
        turned = attention(query, key, value).transpose(1, 2)
        return attention(turned, turned * 2, turned + 1).transpose(1, 2)

    check(Decoder(Attending(axial)), models.tokens, [8], (11, 5), symbolic=True)


@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_one_trace_takes_any_length(exchange):
    check(attending("packed"), models.tokens, (2, 4), (11, 3, 4, 40), symbolic=True, context_exchange=exchange)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_any_number_of_key_heads(exchange, overlap):
    mixers = [Attention("slopes", heads, grouped) for heads, grouped in ((1, False), (3, True), (6, False))]
    check(Decoder(*mixers), models.tokens, (2, 3, 4), context_exchange=exchange, overlap=overlap)


@pytest.mark.parametrize(
    "model, exchange",
    [(attending, "keys"), (attending, "heads"), (lambda: Decoder(SoftCapped()), "auto")],
    ids=["keys", "heads", "written out"],
)
def test_key_heads_travel_before_they_are_repeated(model, exchange):
    trace = check(model(), models.tokens, [2], context_exchange=exchange)
    sent = [moved for moved in transfers(trace) if moved.shape[-1:] != (models.VOCABULARY,)]
    assert max(math.prod(moved.shape) for moved in sent) <= 2 * 11 * 8 * (4 if exchange == "heads" else 2)


@pytest.mark.parametrize("make", [NanoGpt, lambda: Decoder(SoftCapped(), SoftCapped())], ids=["fused", "soft cap"])
def test_attention_that_is_written_out_has_only_its_own_queries(make):
    assert not squares(check(make(), models.tokens, (2, 3)), 11)
    check(make(), models.tokens, [4], (11, 3), symbolic=True)


MIXERS = {
    "convolution": (Convolution, "aten.convolution.default mixes positions"),
    "scan": (lambda: Function(lambda x: x.cumsum(1) / 4), "aten.cumsum.default mixes positions"),
    "pooling": (lambda: Function(lambda x: x.amax(1, keepdim=True)), "aten.amax.default mixes positions"),
    "shift": (lambda: Function(lambda x: x.roll(1, 1)), "aten.roll.default mixes positions"),
    "every other": (lambda: Function(lambda x: x[:, ::2].sum(1, True)), "aten.slice.Tensor picks positions"),
}


@pytest.mark.parametrize("name", MIXERS)
def test_an_op_that_mixes_positions_gets_them_all_and_is_named(name):
    make, reason = MIXERS[name]
    trace = check(Decoder(Attention(), make()), models.tokens, [3])
    assert dict(trace.mixing)["blocks.1.mixer"] == f"gets operands whole, since {reason}"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(1, keepdim=True),
        lambda x: x.transpose(1, 2).mean(-1)[:, None],
        lambda x: x[:, 2:-1][:, 1:].square().sum(1, keepdim=True) / 9,
        lambda x: x[:, -3:].mean(1, keepdim=True),
        lambda x: x.transpose(0, 1).flatten(0, 1).tanh().unflatten(0, (x.shape[1], -1)).transpose(0, 1),
    ],
    ids=["mean", "mean of the last", "windows", "last three", "length first"],
)
def test_sums_and_slices_of_positions_need_no_gather(function):
    model = Decoder(Function(function))
    trace = check(model, models.tokens, (2, 4), (11, 7), symbolic=True)
    gathered = [moved for moved in transfers(trace) if isinstance(moved.source, Dealt)]
    assert not trace.mixing and [moved.shape[-1] for moved in gathered] == [models.VOCABULARY]


def test_differences_of_neighbours():
    check(Decoder(Function(lambda x: (x[:, 1:] - x[:, :-1]).square().mean(1, True))), models.tokens, (2, 3))


@pytest.mark.parametrize("length", [1, 2])
def test_fewer_positions_than_members(length):
    check(
        decoder("llama"), lambda *args, **more: dict(input_ids=models.tokens(*args, **more)["input_ids"]), [3], [length]
    )


@pytest.mark.parametrize(
    "family, batches, options",
    [
        ("llama", packed_tokens, {}),
        ("mistral", models.padded_tokens, dict(sliding_window=4)),
        ("gemma2", models.padded_tokens, dict(sliding_window=4, attn_implementation="eager")),
    ],
)
def test_decoders_of_transformers(family, batches, options):
    trace = check(decoder(family, **options), batches, [3])
    assert not squares(trace, 11) and all("attn" in path for path, _ in trace.mixing)


@pytest.mark.slow
def test_latent_attention_fills_a_members_own_keys():
    sizes = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=12, head_dim=4)
    trace = check(decoder("deepseek_v3", 4, 4, **sizes), models.tokens, [2])
    assert not any("whole" in text for _, text in trace.mixing)


@pytest.mark.slow
@pytest.mark.parametrize("batches", [packed_tokens, models.padded_tokens])
def test_long_masks_of_transformers(batches):
    assert not squares(check(decoder("mistral", sliding_window=200), batches, [2], [601]), 601)


def test_an_encoder_and_a_decoder_of_different_lengths():
    def batches(step, rank, length):
        return models.padded_tokens(step, rank, length=length) | dict(labels=models.tokens(step, 1, length=5)["labels"])

    assert check(t5(), batches, [2]).lengths == {11, 5}


class Layers(nn.Module):
    """Torch's own, with the sequence first, on features."""

    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Linear(5, 16), nn.TransformerEncoderLayer(16, 2, 20, dropout=0.0)

    def forward(self, x):
        hidden = self.layer(self.first(x).transpose(0, 1), src_key_padding_mask=x[:, :, 0] > 1)
        return nn.functional.mse_loss(hidden[..., :5], x.transpose(0, 1))


def test_torchs_own_layers_send_nothing_but_keys_and_the_loss():
    trace = check(Layers(), lambda step, rank, length: dict(x=torch.randn(3, length, 5)), [2], context_exchange="keys")
    forward = [
        moved for node in trace.graph.nodes if (moved := redistribution_of(node)) and not origin_of(node).backward
    ]
    assert [moved.shape for moved in forward] == [(3, 2, 11, 8)] * 2 + [()]


def test_one_position_of_features():
    check(Layers(), lambda step, rank, length: dict(x=torch.randn(3, length, 5)), [2], [1])


def test_a_model_without_a_sequence_is_refused():
    with pytest.raises(autopar.StrategyError, match="context=2 finds no sequence"):
        trace_of(captured(nn.Linear(3, 3), torch.ones(2, 3)), 2)


def test_heads_cannot_be_traded_for_attention_that_is_written_out():
    with pytest.raises(autopar.StrategyError, match="context_exchange='heads' needs a fused kernel"):
        trace_of(captured(NanoGpt(), models.tokens(0, 0)), 2, context_exchange="heads")
