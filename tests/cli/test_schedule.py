import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from autopar.cli import main
from autopar.report.schedule import svg
from autopar.schedules import NAMES, generate, lower, read

ROOT = Path(__file__).parents[2]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_module_prints_json():
    command = [
        sys.executable,
        "-m",
        "autopar",
        *["schedule", "dualpipev", "--ranks", "4", "--microbatches", "8", "--json"],
    ]
    figures = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert (figures["makespan"], figures["peak_activations"]) == (54, [9, 9, 9, 9])
    assert figures["bubble"] == pytest.approx(6 / 54)


def test_the_grid_shows_idle_time(capsys):
    assert main(["schedule", "1f1b", "--ranks", "2", "--microbatches", "2"]) == 0
    out = capsys.readouterr().out
    assert "rank 0  0F0 0F1 .   .   0B0---- .   0B1----\nrank 1  .   1F0 1B0---- 1F1 1B1---- .   .\n" in out
    assert "makespan 9, bubble 33.3%, peak activations by rank 2, 1" in out


def test_exports_hold_the_schedule(capsys):
    exports = "--csv a.csv --comms-csv b.csv --trace t.json"
    assert main(f"schedule ZBVZeroBubble --ranks 2 --microbatches 4 {exports}".split()) == 0
    schedule = generate("ZBVZeroBubble", 2, 4)
    assert (read("a.csv"), read("b.csv")) == (schedule, lower(schedule))
    events = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [(e["pid"], e["name"]) for e in events] == [(r, str(c)) for r in (0, 1) for c in schedule.rows[r]]
    assert max(event["ts"] + event["dur"] for event in events) == pytest.approx(25_000)
    capsys.readouterr()
    assert main(["schedule", "b.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["makespan"] == 25


def test_a_files_name_stays_text_in_the_picture():
    Path("<b>&.csv").write_text("0F0,0B0")
    assert main(["schedule", "<b>&.csv", "--svg", "out.svg"]) == 0
    titles = [title.text for title in ElementTree.parse("out.svg").iter(SVG + "title")]
    assert titles[0].startswith("<b>&.csv") and titles[1:] == ["0F0", "0B0"]


@pytest.mark.parametrize("name", NAMES)
def test_the_manuals_pictures_are_current(name):
    """Redraw with `autopar schedule NAME --ranks 4 --microbatches 8 --svg PATH`."""
    assert (ROOT / f"docs/images/schedule-{name.lower()}.svg").read_text() == svg(generate(name, 4, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("DualPipeV --ranks 4 --microbatches 6", "Raise microbatches to 8"),
        ("gpip", 'Did you mean "GPipe"'),
        ("GPipe --ranks 4", "needs its size"),
        ("absent.csv", "absent.csv: No such file"),
        ("one.csv --ranks 2", "--ranks is 2, but one.csv has 1"),
        ("one.csv --svg absent/out.svg", "absent/out.svg: No such file"),
        ("GPipe --ranks four", "invalid int value"),
    ],
)
def test_a_mistake_gives_one_message_and_a_failure(capsys, arguments, message):
    Path("one.csv").write_text("0F0,0B0")
    assert main(["schedule", *arguments.split()]) != 0
    out, err = capsys.readouterr()
    assert not out and re.search(message, err)
