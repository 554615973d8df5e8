import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.benchmark import BenchmarkError
from tools.benchmark.contenders import SUITES, Contender
from tools.benchmark.links import LINKS, connect
from tools.benchmark.results import Contest, Result, Setting
from tools.benchmark.targets import least_bytes, problems, share_of_limit, verdicts
from tools.benchmark.workloads import WORKLOADS

BENCH = Path(__file__).parents[2] / "tools" / "bench.py"


@pytest.mark.slow
def test_two_peers_train_alike_and_send_what_they_should(tmp_path):
    options = "--workload tiny --link loopback --only ddp fsdp2:reshard=false --rounds 2 --steps 2 --json".split()  # noqa: SIM905
    done = subprocess.run([sys.executable, BENCH, *options, tmp_path / "out.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| fsdp2:reshard=false |" in done.stdout

    [contest] = json.loads((tmp_path / "out.json").read_text())
    ddp, fsdp = contest["results"]
    assert len(ddp["losses"]) == 7  # two to start, two rounds of two, and one for memory
    assert ddp["losses"][-1] < ddp["losses"][0]
    assert fsdp["losses"] == pytest.approx(ddp["losses"], rel=1e-5)
    weights = 4 * ddp["parameters"]
    for result, copies_sent, copies_held in ((ddp, 1, 4), (fsdp, 1.5, 2)):
        assert len(result["round_seconds"]) == 2
        assert copies_held * weights < result["peak_bytes"] < 20 * weights < result["peak_rss_bytes"]
        assert result["bytes_sent"] >= copies_sent * weights
        if "other programs' bytes count too" not in done.stderr:
            assert result["bytes_sent"] < 1.1 * copies_sent * weights


@pytest.mark.slow
def test_the_race_of_host_time_gives_ratios(tmp_path):
    options = "--host --workload tiny --only ddp autopar:zero=3 --rounds 1 --steps 1 --json".split()  # noqa: SIM905
    done = subprocess.run([sys.executable, BENCH, *options, tmp_path / "out.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ddp, ours = json.loads((tmp_path / "out.json").read_text())["2"].values()
    assert 0 < ours["optimizer_ms"] < ours["step_ms"] and not ours["launches"]
    assert f"({ours['step_ms'] / ddp['step_ms']:.2f}x)" in done.stdout and "launches" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "plain", "others"),
    [
        ("torch", "torch-tp:plan=plain", ("torch-tp:plan=shared", "torch-tp:plan=sp")),
        ("deepspeed", "autotp:loss=plain", ("autotp:loss=vocab", "autotp:loss=fused")),
    ],
)
def test_tensor_parallel_peers_train_as_ddp_does(tmp_path, library, plain, others):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    options = [*"--workload tiny --link loopback --rounds 1 --steps 1 --only ddp".split(), plain, *others]  # noqa: SIM905
    command = [sys.executable, BENCH, *options, "--json", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [contest] = json.loads((tmp_path / "out.json").read_text())
    ddp, *peers = contest["results"]
    assert [peer["losses"] for peer in peers] == [pytest.approx(ddp["losses"], rel=1e-5)] * 3


def test_ranks_that_share_a_batch_feed_the_tokens_that_they_would_feed_apart():
    workload = WORKLOADS["tiny"]
    for rank, sharing, members in ((3, 1, [3]), (1, 2, [0, 1]), (2, 2, [2, 3]), (3, 2, [2, 3])):
        batch = workload.group_batch(5, rank, sharing)
        for key in ("input_ids", "labels"):
            assert torch.equal(batch[key], torch.cat([workload.batch(5, member)[key] for member in members]))


def made_up(name, seconds=1.0, **changes):
    result = Result(Contender.parse(name), 25_000_000, (seconds,), 1.0, 100, 200, 1e8, None, None, (9.0, 8.0))
    return dataclasses.replace(result, **changes)


def contest_of(*results):
    return Contest(Setting(WORKLOADS["reference"], LINKS["1gbit"]), results, ())


def test_a_stray_loss_or_a_way_round_the_link_fails_the_contest():
    assert not list(problems(contest_of(made_up("alone", losses=(9.0, 8.5), bytes_sent=0), made_up("ddp"))))
    for changes, cause in (
        ({"losses": (9.0, 8.01)}, "at step 1"),
        ({"losses": (9.0, float("nan"))}, "at step 1"),
        ({"bytes_sent": 1e3}, "went round"),
    ):
        [problem] = problems(contest_of(made_up("autopar:zero=2", **changes), made_up("ddp")))
        assert problem.startswith("autopar:zero=2") and cause in problem


def test_targets_are_judged_against_the_best_peer_of_the_same_class():
    ours = made_up("autopar:zero=3", 1.5, peak_bytes=60)
    contest = contest_of(
        made_up("alone"),
        made_up("fsdp2", 4.0, peak_bytes=80),
        made_up("deepspeed:stage=3", 2.7),
        made_up("fsdp2:reshard=false", 2.0),
        made_up("fsdp2:compile=true", 2.0),
        ours,
    )
    speed, memory, _ = verdicts(contest)
    assert (speed.against, speed.value, speed.met) == ("deepspeed:stage=3", pytest.approx(1.8), False)
    assert (memory.against, memory.value, memory.met) == ("fsdp2", 0.75, False)


SHARED, OWN = 'autopar:tensor=2,shared_batch=true,outputs=["loss"]', 'autopar:tensor=2,outputs=["loss"]'


def test_tensor_targets_are_judged_against_the_fastest_such_peer_and_ddp():
    seconds, peaks = {"ddp": 1.5, "torch-tp:plan=shared": 1.25, SHARED: 1.0, OWN: 1.5}, {"torch-tp:plan=shared": 125}
    contest = contest_of(
        *(made_up(name, seconds.get(name, 2.0), peak_bytes=peaks.get(name, 100)) for name in SUITES["tensor"])
    )

    def judged(**setting):
        changed = dataclasses.replace(contest, setting=dataclasses.replace(contest.setting, **setting))
        return [(*dataclasses.astuple(verdict)[:5], verdict.met) for verdict in verdicts(changed)]

    memory = (SHARED, "memory", "torch-tp:plan=shared", 0.8, 0.9, True)
    assert judged() == [
        (SHARED, "speed", "torch-tp:plan=shared", 1.25, 1.3, False),
        memory,
        (SHARED, "speed", "ddp", 1.5, 1.2, True),
        (OWN, "speed", "ddp", 1.0, 1.2, False),
    ]
    assert judged(link=LINKS["loopback"]) == [(SHARED, "speed", "torch-tp:plan=shared", 1.25, 1.05, True), memory]
    assert judged(world_size=4) == judged(workload=WORKLOADS["vocabulary"]) == []


def test_tensor_parallel_peers_are_no_rivals_of_data_parallelism():
    contest = contest_of(made_up("ddp", 2.0), made_up("torch-tp"), made_up("autotp"), made_up("autopar:zero=0"))
    assert [verdict.against for verdict in verdicts(contest) if verdict.measure == "speed"] == ["ddp"]


@pytest.mark.parametrize("name", ["torch-tp", SHARED, OWN])
def test_tensor_parallelism_must_send_activations_and_not_weights(name):
    needed = 48 * 2**20  # 6 layers, each with 4 all-reduces of 8 x 128 x 512 floats
    assert least_bytes(contest_of().setting, made_up(name), zero=0) == needed
    assert not list(problems(contest_of(made_up(name, bytes_sent=0.9 * needed))))
    [problem] = problems(contest_of(made_up(name, bytes_sent=0.4 * needed)))
    assert "went round" in problem


@pytest.mark.parametrize(("sent", "limit"), [(2e8, 1.2), (1.5e8, 1.2), (1.4e8, 1.12), (1e8, 1.0)])
def test_the_limit_counts_neither_wasted_bytes_nor_bytes_that_were_not_sent(sent, limit):
    ours = made_up("autopar:zero=3", 1.5, bytes_sent=sent)  # the stage's count is 150 MB, at 125 MB/s
    assert share_of_limit(contest_of(made_up("alone"), ours), ours) == pytest.approx(limit / 1.5)


def test_a_mistyped_contender_names_the_cause():
    assert all(Contender.parse(name).name == name for names in SUITES.values() for name in names)
    for name, cause in (
        ("fsdp", "fsdp2"),
        ("ddp:bucket=1", "bucket_mb"),
        ("autopar:3", "="),
        ("fsdp2:reshard=no", "true"),
        ("torch-tp:plan=sequence", "plain, shared, sp"),
        ("autotp:loss=chunked", "plain, vocab, fused"),
    ):
        with pytest.raises(BenchmarkError, match=cause):
            Contender.parse(name)


def test_a_link_that_cannot_be_shaped_names_the_way_out(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(BenchmarkError, match=r"needs root.*--link loopback"), connect(LINKS["1gbit"]):
        pass
