"""Checkpoints of `torch.distributed.checkpoint`, in both directions."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import autopar
from tests.eager.support import Stack, in_order, rows
from tests.oracle import assert_close, sgd, train_plain, whole_state
from tests.ranks import on_ranks


def make():
    model = Stack(in_order, 2)
    model.register_buffer("seen", torch.zeros(3))
    return model


def adamw(parameters):
    parameters = list(parameters)
    groups = [dict(params=[p for p in parameters if p.dim() == dim], weight_decay=dim / 10) for dim in (2, 1)]
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-6)


def steps(model, optimizer, rank, numbers):
    for number in numbers:
        model(**rows(number, rank)).backward()
        optimizer.step()
        optimizer.zero_grad()


def fresh(strategy, optimizer=adamw):
    torch.manual_seed(7)
    model = autopar.compile(make(), strategy)
    return model, optimizer(model.parameters())


def by_name(model, optimizer):
    return dict(app=dict(zip(("model", "optim"), get_state_dict(model, optimizer))))


def by_position(model, optimizer):
    return dict(model=model.state_dict(), optimizer=optimizer.state_dict())


def flat(model, optimizer):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    return weights | dict(optimizer=state)


@on_ranks(2)
def test_a_run_under_fsdp2_goes_on(rank, tmp_path):
    _, expected = train_plain(make, rows, 2, adamw, steps=4)
    torch.manual_seed(0)
    model, shard = make(), functools.partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    for module in (*model.layers, model):
        shard(module)
    steps(model, optimizer := adamw(model.parameters()), rank, range(2))
    for layout, strategy in ((by_name, dict(zero=3)), (by_position, dict(partition="use_order")), (flat, dict(zero=0))):
        folder = tmp_path / layout.__name__
        dcp.save(layout(model, optimizer) | dict(progress=dict(step=2, seen=torch.ones(2))), checkpoint_id=folder)
        ours, stepper = fresh(strategy)
        stepper.param_groups[0]["lr"] = 5.0
        with pytest.raises(autopar.CheckpointError, match="allow_pickle=True"):
            autopar.load(folder, ours, stepper)
        assert_close(
            autopar.load(folder, ours, stepper, allow_pickle=True), dict(progress=dict(step=2, seen=torch.ones(2)))
        )
        steps(ours, stepper, rank, range(2, 4))
        assert_close(whole_state(ours), expected, strategy)


@on_ranks(2)
def test_ranks_that_held_the_same_flat_state_have_each_written_some(rank, tmp_path):
    plain = make()
    steps(plain, optimizer := adamw(plain.parameters()), 0, range(2))
    dcp.save(flat(plain, optimizer), checkpoint_id=tmp_path)
    ours, stepper = fresh(dict(zero=3))
    autopar.load(tmp_path, ours, stepper, allow_pickle=True)
    for model, each in ((plain, optimizer), (ours, stepper)):
        steps(model, each, 0, range(2, 4))
    assert_close(whole_state(ours), plain.state_dict())


@pytest.mark.slow
@on_ranks(2)
def test_dcp_saves_and_loads_a_compiled_model(rank, tmp_path):
    _, expected = train_plain(make, rows, 2, adamw, steps=4)
    strategies = [dict(zero=3), dict(zero=1, partition="greedy_even"), dict(pipeline=2)]
    for index, strategy in enumerate(strategies):
        torch.manual_seed(0)
        model = autopar.compile(make(), strategy)
        steps(model, optimizer := adamw(model.parameters()), rank, range(2))
        dcp.save(by_name(model, optimizer), checkpoint_id=tmp_path / str(index))
        dcp.load(state := dict(app=dict(model=make().state_dict())), checkpoint_id=tmp_path / str(index))
        assert_close(state["app"]["model"], whole_state(model))

        model, optimizer = fresh(strategies[index % 2 - 2])
        dcp.load(state := by_name(model, optimizer), checkpoint_id=tmp_path / str(index))
        set_state_dict(model, optimizer, model_state_dict=state["app"]["model"], optim_state_dict=state["app"]["optim"])
        steps(model, optimizer, rank, range(2, 4))
        assert_close(whole_state(model), expected, strategy)


@on_ranks(2)
def test_what_does_not_fit_changes_nothing(rank, tmp_path):
    plain = make()
    steps(plain, optimizer := sgd(plain.parameters()), 0, range(1))
    weights = plain.state_dict()
    saved = {
        "is no AdamW": by_name(plain, optimizer),
        "Missing keys: seen": dict(model={name: t for name, t in weights.items() if name != "seen"}),
        "Missing from the saved optimizer": dict(model=weights),
        "Shapes differ": dict(model=weights | dict(seen=torch.ones(4))),
        r"each of ema\., student\.": dict(student=weights, ema=weights),
        r"each of ema\.model\., net\.": dict(net=weights, ema=dict(model=weights)),
        "only by position": dict(model=weights, for_head=optimizer.state_dict(), for_body=optimizer.state_dict()),
        "holds only other": dict(other=torch.ones(1)),
        "failed for": by_name(plain, adamw(plain.parameters())),
    }
    model, optimizer = fresh(dict(zero=3))
    before = whole_state(model)
    for index, (message, state) in enumerate(saved.items()):
        dcp.save(state, checkpoint_id=(folder := tmp_path / str(index)))
        if message == "failed for":
            (folder / f"__{rank}_0.distcp").write_bytes(b"cut short")
            torch.distributed.barrier()
        with pytest.raises(autopar.CheckpointError, match=message):
            autopar.load(folder, model, optimizer, allow_pickle=True)
        assert_close(whole_state(model), before)
        assert not optimizer.state
    dcp.load(dict(ema=model.state_dict()), checkpoint_id=tmp_path / "4")  # as that error advises
    assert_close(whole_state(model), weights)
    with pytest.warns(match="Missing keys: seen") if rank == 0 else torch.no_grad():
        autopar.load(tmp_path / "1", model, strict=False, allow_pickle=True)
