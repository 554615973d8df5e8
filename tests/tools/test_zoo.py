"""A sample of the architectures that tools/zoo.py trains."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_sample_of_architectures_trains_right(tmp_path):
    names, lines = ["resnet", "opt", "big_bird"], tmp_path / "zoo.jsonl"
    tool = Path(__file__).parents[2] / "tools/zoo.py"
    subprocess.run([sys.executable, tool, *names, "--json", lines], check=True, timeout=600)
    results = [json.loads(line) for line in lines.read_text().splitlines()]
    assert [(result["name"], result["verdict"]) for result in results] == [(name, "right") for name in names]
    assert [result["opaque"] for result in results] == [0, 0, 1]
