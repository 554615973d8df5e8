"""Recomputation saves memory, and changes no bit."""

import torch

import autopar
from autopar.ir.aten import results_of
from tests.models import gpt2, tokens
from tests.oracle import engine_of
from tests.ranks import on_ranks


def _saved_bytes(model):
    saved = [autopar.ir.value_of(node) for node in results_of(engine_of(model).latest.programs[0].forward).values()]
    return sum(dict(value.storage for value in saved if value.role == "activation").values())


def _gradients(model):
    torch.manual_seed(1)
    model(**tokens(0, 0, 4, 16), use_cache=False).loss.backward()
    return [parameter.grad for parameter in model.parameters()], torch.rand(1)


@on_ranks(1)
def test_dropout_is_replayed_and_less_is_saved(rank):
    def make():
        torch.manual_seed(0)
        return gpt2(resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2)

    expected, saved = _gradients(make()), {}
    for policy in ("none", "selective", "full", "own", "own, reentrant"):
        model, own = make(), policy.startswith("own")
        if own:
            model.gradient_checkpointing_enable(dict(use_reentrant="reentrant" in policy))
        autopar.compile(model, dict(recompute="none" if own else policy))
        torch.testing.assert_close(_gradients(model), expected, atol=0, rtol=0)
        assert not engine_of(model).latest.trace.opaque
        saved[policy] = _saved_bytes(model)
    assert max(saved["full"], saved["own"], saved["own, reentrant"]) < saved["selective"] < saved["none"], saved
