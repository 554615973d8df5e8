"""Programs written against a release keep working."""

from pathlib import Path

from tests.surface.facts import facts


def test_every_released_name_signature_flag_key_and_pass_is_still_there():
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    assert len(released) > 1000
    assert sorted(set(released) - set(facts())) == []
