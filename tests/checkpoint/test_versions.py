"""Every release must open the checkpoints in `version_*`. Never write one again: a new version gets a new folder.

Two ranks saved each under ZeRO-3, with the model, the optimizer and the extra that are made below. In version 2 the
matrices are cut by columns.
"""

import collections
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import autopar
from autopar.cli import main
from tests import ranks
from tests.checkpoint.support import assert_same, contents
from tests.passes.support import columns_plugin


def fresh(strategy=None):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(0))
    if strategy:
        autopar.compile(model, strategy)
    return model, [torch.optim.AdamW(model.parameters())]


def as_saved(strategy=None):
    """Values that need no arithmetic, and so are the same under any version of torch."""
    model, (optimizer,) = fresh(strategy)
    model.count += 7
    optimizer.param_groups[0]["lr"] = 0.25
    for parameter in model.parameters():
        ramp = torch.arange(float(parameter.numel())).view(parameter.shape)
        parameter.detach().copy_(ramp + 0.5)
        moments = {"exp_avg": -ramp, "exp_avg_sq": ramp + 10}
        optimizer.state[parameter] = {key: torch.empty_like(parameter).copy_(value) for key, value in moments.items()}
        optimizer.state[parameter]["step"] = torch.tensor(3.0)
    return model, [optimizer]


def extra_of(rank):
    return {"step": 3, "best": float("inf"), "milestones": collections.Counter([5]), 1: (rank, torch.arange(rank + 1))}


def _open(rank, world_size, path, strategy):
    with columns_plugin():
        model, optimizers = fresh(strategy)
    extra = autopar.load(path, model, optimizers)
    assert repr(extra) == repr(extra_of(rank))
    assert_same(contents(model, optimizers), contents(*as_saved()))
    return torch.initial_seed()


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens(version, capsys):
    path = Path(__file__).with_name(f"version_{version}")
    assert main(["checkpoint", "inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["version"] == version
    assert main(["checkpoint", "verify", str(path)]) == 0
    with pytest.warns(UserWarning, match="different values of extra"):
        _open(0, 1, path, None)
    for strategy in (dict(zero=1, partition="greedy_even"), dict(zero=3), dict(zero=3, passes=["columns"])):
        assert ranks.run(2, _open, path, strategy) == [11, 11]
