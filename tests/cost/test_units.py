"""Tokens a second, MFU, accumulation, fused kernels and repeated calls."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.cost import repeats
from autopar.cost.fusion import Fusible, kernels_of
from autopar.cost.hardware import PRESETS
from autopar.cost.step import predict
from tests import models
from tests.cost.stack import meta_stack, rows


@pytest.mark.parametrize(
    ("strategy", "batches"),
    [({"zero": 3, "recompute": "full"}, 2), ({"context": 2}, 1), ({"pipeline": 2, "microbatches": 4}, 2)],
)
def test_mfu_counts_the_models_own_products_whatever_the_strategy(strategy, batches):
    model = models.llama(attn_implementation="eager", num_hidden_layers=2)
    ids = torch.zeros(2, 6, dtype=torch.long)
    example = dict(input_ids=ids, labels=ids.clone())
    with FlopCounterMode(display=False) as counter:
        model(**example).loss.backward()
    report = autopar.explain(autopar.plan(model, strategy, example, 2, hardware="b200"))
    assert report.tokens_per_second * report.step_seconds * 2 == pytest.approx(batches * 12)
    assert report.mfu * 2250e12 * report.step_seconds * 2 == pytest.approx(
        batches * counter.get_total_flops(), rel=0.01
    )


@pytest.mark.parametrize(("zero", "sendings"), [(0, 1), (3, 4)])
def test_accumulation_repeats_the_calls_and_sends_only_what_no_sync_does(zero, sendings):
    def step(calls):
        return predict(autopar.plan(meta_stack(), {"zero": zero, "assumed_accumulation": calls}, rows(4096), 4))

    one, four = step(1), step(4)
    assert four.wire_bytes == sendings * one.wire_bytes
    assert 3.9 * one.computation_seconds < four.computation_seconds < 4 * one.computation_seconds
    assert four.peak_bytes - one.peak_bytes == 4 * 2 * 64 * 256 * 4 // (4 if zero else 1)


def test_ops_join_one_kernel_unless_a_library_call_lies_between():
    operand, product = Fusible((), None, False), Fusible((2,), None, False)
    chain = [operand, Fusible((0,), None, True), Fusible((1,), None, True), product, Fusible((3, 1), None, True)]
    found = [(kernel.members, kernel.reads, kernel.writes) for kernel in kernels_of(chain, [4])]
    assert found == [([1, 2], {0}, {1, 2}), ([4], {1, 3}, {4})]


def test_under_inductor_a_chain_of_ops_moves_its_ends_alone():
    machine = replace(PRESETS["h100"], op_seconds=0, memory_bandwidth=1e9)

    def seconds(backend, length):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(64, 64), *(nn.Tanh() for _ in range(length))).requires_grad_(False)
        return predict(autopar.plan(model, {"backend": backend}, rows(1000), 1, hardware=machine)).step_seconds

    each = 2 * 1000 * 64 * 4 / 1e9
    assert seconds("eager", 6) - seconds("eager", 1) == pytest.approx(5 * each, rel=0.01)
    assert seconds("inductor", 6) == pytest.approx(seconds("eager", 1), rel=0.01)


def test_a_long_pipeline_costs_the_same_when_its_bodies_are_walked_once(monkeypatch):
    strategy = {"pipeline": 2, "microbatches": 8, "tensor": 2, "shared_batch": True}
    plan = autopar.plan(meta_stack(4, 1024), strategy, rows(8192, 1024), 4, hardware="a100")
    whole = predict(plan)
    monkeypatch.setattr(repeats, "_MANY_NODES", 0)
    brief = predict(plan)
    assert len(brief.spans) < len(whole.spans)
    assert brief.wire_bytes == whole.wire_bytes
    assert (brief.step_seconds, brief.peak_bound) == pytest.approx((whole.step_seconds, whole.peak_bound), rel=0.01)


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal, self.scale = causal, nn.Parameter(torch.ones(64))

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x * self.scale, x, x, is_causal=self.causal).sum()


@pytest.mark.parametrize(
    ("hardware", "length", "share"),
    [("cpu", 256, 1), ("cpu", 2048, 5 / 8), ("cpu", 8192, 17 / 32), ("h100", 2048, 0.5)],
)
def test_a_causal_mask_saves_half_of_attention_but_for_a_cpus_band(hardware, length, share):
    only_products = replace(PRESETS[hardware], memory_bandwidth=1e30, op_seconds=1e-30, exp_seconds=1e-30)

    def seconds(causal):
        plan = autopar.plan(Attention(causal), {"zero": 0}, torch.zeros(2, 4, length, 64), 1, hardware=only_products)
        return predict(plan, only_products).computation_seconds

    assert seconds(True) / seconds(False) == pytest.approx(share, rel=0.01)
