"""A strategy, hardware or schedule file, however odd, is read or refused with autopar's own error."""

import dataclasses
import json

import pytest
import torch

import autopar
from autopar.cost.hardware import PRESETS
from autopar.strategy import as_strategy

H100 = dataclasses.asdict(PRESETS["h100"])


def plan(strategy, hardware=None):
    return autopar.plan(torch.nn.Linear(2, 2), strategy, torch.ones(2, 2), 2, hardware=hardware)


ODD = {
    "digits.json": ('{"memory_limit": 1%s}' % ("0" * 400), "more than 300 digits"),
    "hex.toml": ("zero = 0x" + "f" * 5000, "more than 300 digits"),
    "dotted.toml": ("a" + ".a" * 100_000 + " = 1", "line 1 has a key of more than 100 parts"),
    "heading.toml": ('\n["a"' + '."a"' * 100_000 + "]", "line 2 has a key of more than 100 parts"),
    "nested.json": ('{"zero": %s}' % ("[" * 200 + "]" * 200), "nested more than 100 deep"),
}


@pytest.mark.parametrize("name", ODD)
def test_a_file_past_pythons_own_limits_is_refused(tmp_path, name):
    text, message = ODD[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(autopar.StrategyError, match=message):
        plan(tmp_path / name)
    with pytest.raises(autopar.StrategyError, match=f"hardware file.*{message}"):
        plan({}, tmp_path / name)


def test_an_endless_file_is_refused(tmp_path):
    for name in ("endless.json", "endless.csv"):
        (tmp_path / name).symlink_to("/dev/zero")
    for strategy, hardware in (
        (tmp_path / "endless.json", None),
        ({}, tmp_path / "endless.json"),
        ({"pipeline": 2, "schedule": tmp_path / "endless.csv"}, None),
    ):
        with pytest.raises(autopar.StrategyError, match="limit of"):
            plan(strategy, hardware)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pipeline": 2, "schedule": "\0.csv"}, "the path of a CSV file"),
        ({"pipeline": 2, "schedule": "\ud800.csv"}, "cannot be the name of a file"),
        ({"memory_limit": "9" * 400}, "a number of bytes"),
    ],
)
def test_a_value_that_the_system_cannot_take_is_refused(fields, message):
    with pytest.raises(autopar.StrategyError, match=message):
        plan(fields)


def test_dots_in_names_and_comments_are_no_keys(tmp_path):
    names = [f"layers.{index}.mlp" for index in range(200)]
    (tmp_path / "s.toml").write_text(f"# {'.' * 200}\nstrategy.opaque = {json.dumps(names)} # {'a.' * 200}")
    assert as_strategy(tmp_path / "s.toml") == autopar.Strategy(opaque=names)


@pytest.mark.parametrize("fields", [{"float32_flops": 1e-320}, {"op_seconds": 1e308}, {"memory": "9" * 400}])
def test_hardware_whose_times_would_be_infinite_is_refused(tmp_path, fields):
    (tmp_path / "h.json").write_text(json.dumps(H100 | fields))
    with pytest.raises(autopar.UsageError, match="Cannot read the hardware file"):
        plan({}, tmp_path / "h.json")


@pytest.mark.parametrize(("rate", "seconds"), [(1e308, 0), (1e-50, 1e50)])
def test_the_most_extreme_hardware_gives_finite_figures(tmp_path, rate, seconds):
    link = {"bandwidth": rate, "latency": seconds}
    rates = {name: rate for name in H100 if name.endswith(("flops", "bandwidth", "share")) and name != "peak_flops"}
    (tmp_path / "h.json").write_text(json.dumps(H100 | rates | {"op_seconds": seconds, "intra": link, "inter": link}))
    report = json.dumps(autopar.explain(plan({"zero": 3}, tmp_path / "h.json")).to_dict())
    assert json.loads(report, parse_constant=pytest.fail)["step_seconds"] >= 0
