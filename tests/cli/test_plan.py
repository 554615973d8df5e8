import json

import pytest

from autopar.cli import main
from tests import models

FACTORY = """
import torch
def build(): return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.ones(4, 8)
def bare(): return torch.nn.Linear(8, 8)
def broken(): raise KeyError("size")
"""


@pytest.fixture
def autopar(tmp_path, monkeypatch, capsys):
    (tmp_path / "net.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_flags_override_the_file_and_json_holds_the_printed_figures(autopar, tmp_path):
    (tmp_path / "s.toml").write_text("zero = 1\nmemory-limit = '80 GiB'\n")
    line = "plan net.py:build --strategy s.toml --zero 3 --no-overlap --ranks 4"
    report = json.loads(autopar(f"{line} --json")[1])
    assert report["strategy"] == {"zero": 3, "overlap": False, "memory_limit": 80 * 2**30}
    assert (report["memory"]["weights"], report["bubble"]) == (2 * 72, 0)
    assert report["peak_bytes"] == sum(report["memory"].values())
    status, text, _ = autopar(line)
    assert status == 0 and f"{report['wire_bytes']} B" in text and f"{report['step_seconds'] * 1000:.1f} ms" in text


def test_a_file_of_deepspeed_s_is_read_as_compile_reads_it(autopar, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    report = json.loads(autopar("plan net.py:build --strategy ds.json --no-overlap --json")[1])
    assert report["strategy"] == {"zero": 2, "overlap": False}


@pytest.mark.slow
def test_the_automatic_choice_is_a_strategy_file_that_reproduces_it(autopar, tmp_path):
    models.llama().config.save_pretrained(tmp_path / "llama")
    line = "plan hf:llama --batch 4 --length 16 --world-size 16 --hardware a100-ethernet"
    (tmp_path / "best.toml").write_text(autopar(f"{line} --auto --compute-dtype bf16")[1])
    report = json.loads(autopar(f"{line} --strategy best.toml --json")[1])
    assert report["strategy"]["compute_dtype"] == "bfloat16"
    assert f"{report['step_seconds'] * 1000:.1f} ms" in (tmp_path / "best.toml").read_text().partition("runners-up")[0]


@pytest.mark.slow
def test_a_quick_search_shares_out_a_global_batch_as_the_full_one_does(autopar, tmp_path):
    models.llama(num_hidden_layers=1).config.save_pretrained(tmp_path / "llama")
    line = "plan hf:llama --length 16 --ranks 4 --hardware h200 --auto --tensor 1 --global-batch 1,024 --json"
    quick, full = (json.loads(autopar(line + flag)[1]) for flag in (" --quick", ""))
    assert full["rows"] * full["strategy"].get("assumed_accumulation", 1) == 16
    assert (quick["strategy"], quick["rows"]) == (full["strategy"], full["rows"])
    for figure in ("step_seconds", "tokens_per_second", "mfu"):
        assert quick[figure] == pytest.approx(full[figure], rel=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan net.py:build --quick", "no effect without --auto"),
        ("plan net.py:build --auto --global-batch 64", "no integer tensor"),
        ("plan net.py:build --auto --optimizer sgd --assumed-optimizer adamw", "two optimizers"),
        ("plan net.py:build --auto --quick --ranks 2 --pipeline auto --schedule nope", "nope"),
        ("plan net.py", "file.py:factory"),
        ("plan nowhere.py:build", "no file nowhere.py"),
        ("plan nowhere:build", "No module named 'nowhere'"),
        ("plan net:biuld", "Did you mean 'build'"),
        ("plan net.py:broken", "broken() failed: KeyError"),
        ("plan net.py:bare", "returns (model, example)"),
        ("plan net.py:build --batch 3", "have no effect"),
        ("plan net.py:build --zero 4", "0, 1, 2 or 3"),
        ("plan net.py:build --memory-limit lots", "80GiB"),
        ("plan net.py:build --memory-limit 1KiB", "over memory_limit=1.0 KiB"),
        ("plan net.py:build --ranks 0", "whole number"),
        ("plan net.py:build --strategy none.toml", "none.toml"),
        ("plan net.py:build --hardware h10", "Did you mean 'h100'"),
        ("plan hf:.", "Cannot build hf:"),
        ("calibrate nowhere/machine.json", "a folder that exists"),
    ],
)
def test_a_mistake_gives_one_message(autopar, line, message):
    status, out, error = autopar(line)
    assert status and not out and message in error and "Traceback" not in error
