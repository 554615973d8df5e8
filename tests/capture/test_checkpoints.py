"""`torch.utils.checkpoint` runs a region twice, and a trace only once. The oracle is the plain model."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.utils import checkpoint

from tests.capture.support import eager_modules
from tests.ranks import on_ranks


def checkpointed(inner, **options):
    return lambda self, x: checkpoint.checkpoint(inner, self, x, **dict(use_reentrant=False) | options)


def dropping(self, x):
    return functional.dropout(functional.linear(x, self.weight).tanh(), 0.5).sin()


@pytest.mark.slow
@on_ranks(1)
def test_a_region_that_only_repeats_is_compiled(rank):
    selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    assert not eager_modules(checkpointed(dropping, context_fn=selective))
    assert not eager_modules(checkpointed(lambda self, x: x.sin(), preserve_rng_state=False))
    assert eager_modules(checkpointed(dropping, context_fn=selective), opaque=["middle"]) == {"middle"}


@pytest.mark.slow
@on_ranks(1)
def test_a_region_whose_second_run_differs_runs_eagerly(rank):
    def counting(self, x):
        self.mean.add_(1)
        return x.sin()

    def normalising(self, x):
        return functional.batch_norm(x.mT, self.mean, self.mean.clone(), training=True).mT.sin()

    for function in (
        checkpointed(dropping, context_fn=lambda: (torch.autocast("cpu"), torch.autocast("cpu"))),
        checkpointed(dropping, preserve_rng_state=False),
        checkpointed(counting),
        checkpointed(counting, use_reentrant=True),
        checkpointed(normalising),
    ):
        assert eager_modules(lambda self, x, function=function: function(self, x).float()) == {"middle"}


@on_ranks(1)
def test_only_the_results_of_a_reentrant_region_have_gradients(rank):
    def leaks(self, x):
        kept = []

        def region(x):
            inner = functional.linear(x, self.weight)
            kept.extend([inner, inner.tanh().mT])
            return kept[-1]

        return checkpoint.checkpoint(region, x, use_reentrant=True).mT * kept[0] + kept[1].mT.sin()

    assert not eager_modules(leaks)
