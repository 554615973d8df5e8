"""A GPU's fused attention returns sizes, seeds and absent tensors beside its result. A CPU's does not."""

import functools

import pytest
import torch

import autopar
from tests import models
from tests.cuda.kernels import use_gpu_ops
from tests.oracle import assert_close, assert_equals_plain, engine_of, train, whole_state
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("attention", ["flash", "efficient", "cudnn"])]


def growing(step, rank):
    return models.tokens(step, rank, rows=4, length=8 + step)


@on_ranks(2)
def test_training_equals_one_process(rank, attention):
    _ops = use_gpu_ops(attention)
    strategies = [dict(pipeline=2, schedule="ZBVZeroBubble", microbatches=4), dict(zero=3, recompute="selective")]
    model = assert_equals_plain(rank, 2, lambda: models.llama(num_hidden_layers=1), growing, strategies, steps=2)
    assert f"{attention}_attention_backward" in str(engine_of(model).latest.trace.graph)
    assert autopar.explain(model).step_seconds > 0


@on_ranks(2)
def test_a_context_group_replaces_the_kernel(rank, attention):
    _ops = use_gpu_ops(attention)
    make = functools.partial(models.llama, num_hidden_layers=1)
    model = assert_equals_plain(rank, 2, make, lambda step, _: models.tokens(step, 0), [dict(context=2)], steps=1)
    assert "_scaled_dot_product" not in str(engine_of(model).latest.trace.graph)


@on_ranks(1)
def test_recomputation_replays_its_dropout(rank, attention):
    _ops = use_gpu_ops(attention)
    make = functools.partial(models.gpt2, n_layer=1, attn_pdrop=0.5, resid_pdrop=0.5)

    def trained(compiled):
        torch.manual_seed(0)
        model = autopar.compile(make(), dict(recompute="full")) if compiled else make()
        losses = train(model, models.tokens, rank, steps=2)
        if compiled:
            assert f"{attention}_attention_backward" in str(engine_of(model).latest.trace.graph)
        return losses, whole_state(model) if compiled else model.state_dict()

    assert_close(trained(True), trained(False))
