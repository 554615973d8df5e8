"""What `explain` says of a compiled model."""

import pytest

import autopar
from tests import models, ranks


def _follows_the_calls(rank, world_size, fields):
    model = autopar.compile(models.llama(use_cache=False), fields, hardware="cpu")
    for step, (rows, length) in enumerate([(4, 5), (6, 7), (12, 16), (4, 9)]):
        batch = models.tokens(step, rank, rows, length)
        model(**batch).loss.backward()
        report = autopar.explain(model)
        assert report.tokens == rows * length
    planned = autopar.explain(autopar.plan(models.llama(use_cache=False), fields, batch, world_size, hardware="cpu"))
    assert report.peak_bytes == pytest.approx(planned.peak_bytes, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [dict(zero=3), dict(pipeline=2, microbatches=4), dict(tensor=2)], ids=str)
def test_it_describes_the_latest_call_whatever_its_graph_was_captured_for(fields):
    ranks.run(2, _follows_the_calls, fields)
