import dataclasses
import json

import pytest

import autopar
from autopar.cost.hardware import PRESETS, as_hardware, default_hardware


@pytest.mark.parametrize("name", PRESETS)
def test_a_saved_file_gives_the_same_hardware(name, tmp_path):
    PRESETS[name].save(tmp_path / "machine.json")
    assert as_hardware(tmp_path / "machine.json") == as_hardware(name.upper())


def test_a_file_may_spell_its_device_and_memory_freely(tmp_path):
    typed = dataclasses.asdict(PRESETS["cpu"]) | {"device": " CPU", "memory": 4.0 * 2**30}
    (tmp_path / "machine.json").write_text(json.dumps(typed))
    assert as_hardware(tmp_path / "machine.json") == PRESETS["cpu"]


def test_the_default_follows_the_device():
    assert [default_hardware(device).device for device in ("cpu", "meta", "cuda:1")] == ["cpu", "cpu", "cuda"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"half_flops": 0}, "half_flops=0 must be a number above 0"),
        ({"half_flops": float("nan")}, "half_flops=nan"),
        ({"node_size": 1.5}, "node_size=1.5 must be a whole number"),
        ({"device": "cpu."}, "must be a type of device"),
        ({"name": "a\x00"}, "printable text"),
        ({"memry": 1}, "Did you mean 'memory'"),
        ({"intra": 3}, "intra=3 must be a Link"),
        ({"inter": {"bandwidth": 1}}, "lacks latency"),
    ],
)
def test_a_wrong_file_is_refused_by_its_field(change, message, tmp_path):
    (tmp_path / "machine.json").write_text(json.dumps(dataclasses.asdict(PRESETS["cpu"]) | change))
    with pytest.raises(autopar.Error, match=message):
        as_hardware(tmp_path / "machine.json")


def test_a_misspelt_preset_is_answered_with_the_right_one():
    with pytest.raises(autopar.Error, match="Did you mean 'a100-ethernet'"):
        as_hardware("a100_ethernet")
