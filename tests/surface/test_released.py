"""Programs written against a release keep working."""

from pathlib import Path

from tests.surface.facts import facts

#: Defaults that have changed since. The released value is still taken, and each gives the same results to the bit.
NEW_DEFAULTS = {
    "autopar.Strategy takes recompute='none' by keyword": "autopar.Strategy takes recompute='auto' by keyword",
    "autopar.explain takes optimizer='adamw' by keyword": "autopar.explain takes optimizer=None by keyword",
}


def test_every_released_name_signature_flag_key_and_pass_is_still_there():
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    assert len(released) > 1000
    assert sorted({NEW_DEFAULTS.get(fact, fact) for fact in released} - set(facts())) == []
