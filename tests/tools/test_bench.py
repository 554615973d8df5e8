import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tools.benchmark import BenchmarkError
from tools.benchmark.contenders import SUITES, Contender
from tools.benchmark.links import LINKS, connect
from tools.benchmark.results import Contest, Result, Setting
from tools.benchmark.targets import problems, share_of_limit, verdicts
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
    ):
        with pytest.raises(BenchmarkError, match=cause):
            Contender.parse(name)


def test_a_link_that_cannot_be_shaped_names_the_way_out(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(BenchmarkError, match=r"needs root.*--link loopback"), connect(LINKS["1gbit"]):
        pass
