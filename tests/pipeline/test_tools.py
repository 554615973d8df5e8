"""The dump, `check` and meta-built models cover pipelines."""

import json

import torch

import autopar
from tests.oracle import assert_close, loss_of, whole_state
from tests.pipeline.zoo import Tokens
from tests.ranks import on_ranks


def _batch(seed):
    ids = torch.randint(1, 60, (2, 5), generator=torch.Generator().manual_seed(seed))
    return dict(ids=ids, labels=ids.roll(1))


def test_the_dump_shows_every_position(tmp_path):
    plan = autopar.plan(Tokens(), dict(pipeline=2, schedule="1F1B", microbatches=2), _batch(0), 4, dump=tmp_path)
    last = max(tmp_path.glob("[0-9]*.txt")).read_text()
    assert last.endswith(str(plan)) and "pipeline rank 1" in last
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events}) == 2
    assert "<svg" in (tmp_path / "index.html").read_text() and (tmp_path / "graph.dot").exists()


def test_check_trains_a_pipeline():
    result = autopar.check(Tokens(), dict(pipeline=2, microbatches=2), _batch(0), 2)
    assert result.difference <= result.tolerance < 1e-4


@on_ranks(2)
def test_a_meta_built_model_starts_as_it_does_without_a_pipeline(rank):
    found = []
    for strategy in (dict(zero=0), dict(pipeline=2, microbatches=2)):
        torch.manual_seed(0)
        with torch.device("meta"):
            model = Tokens()
        autopar.compile(model, strategy, example=_batch(0))
        found.append((whole_state(model), loss_of(model(**_batch(rank))).detach()))
    assert_close(*found)
