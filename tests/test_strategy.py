"""An invalid strategy raises at once, naming the field and what is allowed."""

import dataclasses
from pathlib import Path

import pytest
import torch

import autopar
from autopar import Strategy, StrategyError
from autopar.strategy import as_strategy


@pytest.mark.parametrize(
    "fields, message",
    [
        (dict(zero=4), "zero must be 0, 1, 2 or 3"),
        (dict(zero=True), "zero must be 0, 1, 2 or 3"),
        (dict(partition="greedy"), "'rows', 'greedy_even', 'use_order'. Did you mean 'greedy_even'"),
        (dict(grad_bucket_mb=-1), "grad_bucket_mb must be a number of MiB"),
        (dict(param_bucket_mb=float("nan")), "param_bucket_mb must be a number of MiB"),
        (dict(overlap="no"), "overlap must be True or False"),
        (dict(grad_streams=17), "from 1 to 16"),
        (dict(compute_dtype="int8"), "compute_dtype must be 'float32', 'bfloat16'"),
        (dict(memory_limit="lots"), "such as '80GiB'"),
        (dict(passes="one"), "passes must be a list of names"),
        (dict(timeout=0), "timeout must be a number of seconds above 0"),
        (dict(zero=0, partition="use_order"), "partition='use_order' has no effect without zero=1, 2 or 3"),
        (dict(overlap=False, param_streams=2), "param_streams=2 has no effect without overlap=True"),
        (dict(microbatches=8), "microbatches=8 has no effect without pipeline=2 or more"),
        (dict(zer0=1), "Did you mean 'zero'"),
    ],
)
def test_an_invalid_field_is_named(fields, message):
    with pytest.raises(StrategyError) as raised:
        as_strategy(fields)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "fields, message",
    [
        (dict(shard_degree=4), "Degrees that do: 2, 3, 6"),
        (dict(pipeline=4), "Depths that do: 2, 3, 6"),
        (dict(hierarchical=8), "has no effect"),
        (dict(opaque=["wieght"]), "no module of the model"),
    ],
)
def test_a_strategy_that_does_not_fit_the_ranks_or_the_model(fields, message):
    with pytest.raises(StrategyError, match=message):
        autopar.plan(torch.nn.Linear(2, 2), fields, torch.ones(2), 6)


def test_every_form_gives_the_same_strategy(tmp_path):
    strategy = Strategy(zero=3, compute_dtype=torch.bfloat16, memory_limit=3 * 2**29, passes=("a",))
    (tmp_path / "s.TOML").write_bytes(
        b'\xef\xbb\xbf[Strategy]\r\nZero = 3\r\ncompute-dtype = "BF16"\r\n'
        b'memory_limit = "1.5 GiB"\r\npasses = ["a"]\r\n'
    )
    assert as_strategy(tmp_path / "s.TOML") == as_strategy(strategy.to_dict()) == strategy


def test_the_empty_file_that_a_failed_search_leaves_gives_the_defaults_with_a_warning(tmp_path):
    (tmp_path / "best.toml").touch()
    with pytest.warns(UserWarning, match="is empty"):
        assert as_strategy(tmp_path / "best.toml") == Strategy()


def test_every_field_is_documented():
    page = (Path(__file__).parents[1] / "docs/strategy.md").read_text()
    assert [field.name for field in dataclasses.fields(Strategy) if f"`{field.name}`" not in page] == []
