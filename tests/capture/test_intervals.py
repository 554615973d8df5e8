"""Masks as intervals, against the same masks computed in full."""

import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import autopar
from autopar.capture.tracing import intervals, masks

aten = torch.ops.aten
COMPARISONS = st.sampled_from([aten.le.Tensor, aten.lt.Tensor, aten.ge.Tensor, aten.gt.Tensor, aten.eq.Tensor])


@given(st.data(), st.integers(1, 5), st.integers(1, 5))
def test_intervals_are_the_mask_or_nothing(data, rows, columns):
    def numbers(count):
        return data.draw(st.lists(st.integers(-2, 2), min_size=count, max_size=count))

    found = dense = torch.tensor(numbers(rows))[:, None] > -2
    for _ in range(data.draw(st.integers(1, 3))):
        keys, compare = numbers(columns), data.draw(COMPARISONS)
        keys = sorted(keys) if data.draw(st.integers(0, 4)) else keys
        operands = [torch.tensor(keys)[None, None], torch.tensor(numbers(rows))[:, None]]
        operands = data.draw(st.permutations(operands))
        if (term := intervals.apply(compare, operands, columns)) is None:
            assert keys != sorted(keys) or 1 in (rows, columns)
            return
        found, dense = intervals.apply(aten.bitwise_and.Tensor, [found, term], columns), dense & compare(*operands)
    places = torch.arange(columns)
    assert torch.equal((found.first[:, None] <= places) & (places < found.end[:, None]), dense[0])


def test_a_long_llamas_mask_is_never_computed(monkeypatch):
    monkeypatch.delattr(masks.Mask, "_blocks")
    sizes = dict(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    tokens = torch.zeros(2, 2**17, dtype=torch.long)
    for window, is_causal in ((None, True), (2**17, True), (2**17 - 1, False)):
        with torch.device("meta"):
            config = hf.MistralConfig(**sizes, num_key_value_heads=1, sliding_window=window, use_cache=False)
            model = hf.MistralForCausalLM(config)
        plan = autopar.plan(model, {}, dict(input_ids=tokens, labels=tokens), 2, hardware="h100")
        assert any("is_causal replaces" in line for line in plan.trace.rewrites) == is_causal
