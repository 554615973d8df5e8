"""A trace, the profiler and the timing log show where a compiled model's time goes."""

import json
import time
from unittest.mock import patch

import pytest
import torch

import autopar
from autopar import comm
from autopar.runtime import recorder
from tests.faults.test_faults import LAYOUTS, Job
from tests.oracle import engine_of
from tests.ranks import on_ranks

DELAY = 0.3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero2", "zero3", "pipeline"])
@on_ranks(2)
def test_a_trace_shows_every_ranks_regions_and_buckets_and_who_waited(rank, layout, tmp_path):
    job, path = Job(rank, LAYOUTS[layout]), tmp_path / "step.json"
    with autopar.trace(job.model, path) as trace:
        for _ in range(2):
            job.step(midway=lambda: time.sleep(DELAY * rank))
    assert trace.exposed_seconds[0] > trace.exposed_seconds[1] + DELAY / 2
    assert trace.step_seconds >= max(DELAY * 0.75, min(trace.exposed_seconds))
    assert trace.predicted.to_dict() == autopar.explain(job.model).to_dict()
    assert all(word in str(trace) for word in ("measured", "predicted", "exposed communication"))

    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    own = [event for event in events if event["pid"] == rank]
    assert {event["pid"] for event in events} == {0, 1} and min(event["ts"] for event in events) == 0
    waited = sum(event["dur"] for event in own if event["cat"] == "exposed communication")
    assert waited / 2e6 == pytest.approx(trace.exposed_seconds[rank])
    names = [event["name"] for event in own if event["cat"] == "computation"]
    assert names.count("optimizer") == 2
    assert any("layers" in name and "forward" in name for name in names), names
    assert any("layers" in name and name.endswith(("backward", "grad")) for name in names), names
    transfers = [event for event in own if event["cat"] == "communication"]
    assert len(transfers) == sum(event["name"].startswith("start ") for event in own)
    if layout == "pipeline":
        assert {"send", "receive"} <= {event["name"].split()[0] for event in transfers}
    else:
        reduced = sum(event["args"]["bytes"] for event in transfers if event["name"].startswith("reduce"))
        assert reduced == 2 * sum(4 * parameter.numel() for parameter in job.model.parameters())

    with torch.profiler.profile() as profile:
        job.step()
    labels = {event.name for event in profile.events()}
    assert not any(label.startswith("gloo:") for label in labels)  # one that outlasts the profiler would crash
    assert {f"autopar: {name}" for name in names if name != "optimizer"} <= labels
    assert {f"autopar: start {event['name']}" for event in transfers} <= labels
    with patch.object(recorder.Recorder, "_span", side_effect=AssertionError("nobody is looking")):
        job.step()


@on_ranks(2)
def test_a_trace_that_cannot_be_made_is_refused_on_every_rank_and_training_goes_on(rank, tmp_path):
    job, path = Job(rank, LAYOUTS["zero3"]), tmp_path / "step.json"
    with pytest.raises(autopar.UsageError, match="cannot write"), autopar.trace(job.model, tmp_path / "no" / "t.json"):
        pytest.fail("the block must not run")
    with pytest.raises(autopar.UsageError, match="did not call the model"), autopar.trace(job.model, path):
        pass
    with pytest.raises(autopar.UsageError, match="fewer steps"), patch.object(recorder, "MAX_SPANS", 5):  # noqa: SIM117
        with autopar.trace(job.model, path):
            job.step()
    with pytest.raises(KeyError), autopar.trace(job.model, path):
        raise KeyError
    assert engine_of(job.model).comm_context.recorder.recording is None and not path.exists()
    job.step()


@pytest.mark.slow
@on_ranks(3)
def test_the_log_names_a_rank_that_is_slowed_on_purpose(rank):
    comm.configure(enabled=True)
    for layout in ("zero2", "zero3"):
        job = Job(rank, LAYOUTS[layout])
        for slow, where in ((1, "loading"), (0, "midway"), (2, "update")):

            def dawdle(place, slow=slow, where=where):
                time.sleep(DELAY * (rank == slow and place == where))

            comm.log_summary(reset=True)
            for _ in range(2):
                dawdle("loading")
                job.step(lambda: dawdle("midway"), lambda: (dawdle("update"), job.optimizer.step()))  # noqa: B023
            summary = comm.log_summary(show_straggler=True)
            assert summary.straggler == slow and summary.late_ms[slow] > 500 * DELAY, (layout, where, summary)


@on_ranks(2)
def test_the_log_holds_a_pipelines_transfers(rank):
    job = Job(rank, LAYOUTS["pipeline"])
    comm.configure(enabled=True)
    job.step(update=lambda: autopar.clip_grad_norm_(job.model, 1.0))
    rows = comm.log_summary().rows
    sent, received = ({(row.nbytes, row.count) for row in rows if row.name == name} for name in ("send", "recv"))
    assert sent == received and sent and all(nbytes for nbytes, _ in sent)
    assert {"exchange", "all_reduce", "header of forward"} <= {row.name for row in rows}
