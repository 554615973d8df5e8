"""The usual ways to save and copy a model."""

import copy
import functools
import io
import itertools

import pytest
import torch
import transformers as hf
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import autopar
from autopar.checkpoint.state import ModelState
from autopar.runtime.model import find_forward
from tests import models
from tests.eager.support import STAGES, Stack, in_order, rows
from tests.oracle import adamw, assert_close, assert_equals_ddp, loss_of, sgd, train, train_plain, whole_state
from tests.ranks import on_ranks

make = functools.partial(Stack, in_order, 2)


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@on_ranks(2)
def test_rank_0_alone_saves_whole_weights(rank, tmp_path):
    _, state = train_plain(models.gpt2, models.tokens, 2, steps=2)
    for index, strategy in enumerate([{}, dict(zero=2, partition="greedy_even")]):
        torch.manual_seed(0)
        model = autopar.compile(models.gpt2(), strategy)
        train(model, models.tokens, rank, steps=2)
        if rank == 0:
            saved = reloaded(model.state_dict())
            assert_close(saved, state)
            assert saved["lm_head.weight"].data_ptr() == saved["transformer.wte.weight"].data_ptr()
            whole = reloaded(model, weights_only=False)
            assert not find_forward(whole)
            assert_close(whole.state_dict(), state)
            for options in ({}, dict(state_dict=model.state_dict())):
                model.save_pretrained(folder := tmp_path / f"{index}-{len(options)}", **options)
                assert_close(hf.AutoModelForCausalLM.from_pretrained(folder).state_dict(), state)
        plain, batch = models.gpt2(), models.tokens(5, rank)
        plain.load_state_dict(state)
        assert_close(model(**batch).loss, plain(**batch).loss)


def step(model, optimizer, batches):
    for batch in batches:
        (loss_of(model(**batch)) / len(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.slow
@on_ranks(2)
def test_a_plain_process_goes_on_from_state_dict(rank):
    _, state = train_plain(make, rows, 2, adamw, steps=3)
    for strategy in [*STAGES, dict(zero=3, partition="use_order"), dict(pipeline=2)]:
        torch.manual_seed(0)
        model = autopar.compile(make(), strategy)
        optimizer = adamw(model.parameters())
        for index in range(2):
            step(model, optimizer, [rows(index, rank)])
        saved, weights = autopar.state_dict(model, optimizer), autopar.state_dict(model)
        step(model, optimizer, [rows(9, rank)])  # the results are copies
        if rank:
            assert saved == weights == {}
            continue
        saved, plain = reloaded(saved), make()
        assert_close(weights, saved["model"])
        plain.load_state_dict(saved["model"])
        (optimizer := adamw(plain.parameters())).load_state_dict(saved["optimizer"])
        step(plain, optimizer, [rows(2, 0), rows(2, 1)])
        assert_close(plain.state_dict(), state, strategy)


@on_ranks(2)
def test_each_refusal_to_pickle_advises_what_works(rank):
    for strategy in (dict(zero=3), dict(zero=1, compute_dtype="bfloat16")):
        model = autopar.compile(make(), strategy)
        step(model, optimizer := adamw(model.parameters()), [rows(0, rank)])
        with pytest.raises(autopar.UsageError, match=r"autopar.unsharded.*autopar.state_dict"):
            reloaded(model.state_dict())
        with autopar.unsharded(model):
            weights = reloaded(model.state_dict())
            with pytest.raises(autopar.UsageError, match=r"autopar.state_dict\(model, optimizer\)") as refusal:
                reloaded(optimizer.state_dict())
            assert "unsharded" not in str(refusal.value)
            saved = reloaded(autopar.state_dict(model, optimizer))
        if rank == 0:
            assert_close(saved["model"], weights)
            assert saved["optimizer"]["state"][0]["exp_avg"].shape == model.layers[0].up.weight.shape


@on_ranks(2)
def test_a_copy_keeps_a_moving_average(rank):
    def script(model, module, rank):
        average, swa = copy.deepcopy(module), AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        assert not find_forward(average) and all(type(p) is torch.nn.Parameter for p in average.parameters())
        optimizer = sgd(module.parameters())
        for index in range(3):
            step(model, optimizer, [rows(index, rank)])
            swa.update_parameters(module)
            with torch.no_grad():
                for mean, parameter in zip(average.parameters(), module.parameters()):
                    mean.lerp_(parameter, 0.3)
        return [each(**rows(7, rank)).detach() for each in (average, swa)]

    assert_equals_ddp(rank, make, script, STAGES)


def with_a_scalar():
    model = make()
    model.scale = torch.nn.Parameter(torch.tensor(1.5))
    return model


@on_ranks(2)
def test_an_average_may_be_assigned_through_data(rank):
    def script(model, module, rank):
        average, optimizer = copy.deepcopy(module), sgd(module.parameters())
        for index in range(2):
            step(model, optimizer, [rows(index, rank)])
            for mean, parameter in zip(average.parameters(), module.parameters()):
                mean.data = mean.data * 0.9 + 0.2 * parameter.data
        return dict(average.state_dict())

    model = assert_equals_ddp(rank, with_a_scalar, script, STAGES[1:])
    weight = model.layers[0].up.weight
    plain = torch.zeros(weight.shape)
    with pytest.raises(autopar.UsageError, match=r"tensor.data.copy_\(value\)"):
        plain.data = weight.data.clone()
    plain.data.copy_(weight.data.clone())
    assert_close(plain, whole_state(model)["layers.0.up.weight"])


@on_ranks(2)
def test_rank_0_alone_keeps_the_best_weights(rank):
    def script(model, module, rank):
        optimizer, best = sgd(module.parameters()), []
        for index in range(3):
            step(model, optimizer, [rows(index, rank)])
            if index == 1 and rank == 0:
                state = module.state_dict()
                best = [dict(copy.deepcopy(state)), {name: tensor.cpu().clone() for name, tensor in state.items()}]
        return reloaded(best)

    assert_equals_ddp(rank, make, script, STAGES[1:3])


def test_stored_names_are_a_plain_models(tmp_path, monkeypatch):
    def with_a_compiled_block():
        model = make()
        model.layers[0] = torch.compile(model.layers[0])
        return model

    model = with_a_compiled_block()
    expected = dict(autopar.state_dict(model))
    assert list(expected) == list(make().state_dict())
    autopar.export(tmp_path / "exported", model)
    autopar.save(tmp_path / "saved", model, sgd(model.parameters()))
    monkeypatch.setattr(ModelState.of, "__defaults__", (str,))
    autopar.save(tmp_path / "as they were", model, sgd(model.parameters()))
    monkeypatch.undo()
    for folder, build in [
        *itertools.product(("exported", "saved"), (make, with_a_compiled_block)),
        ("as they were", with_a_compiled_block),
    ]:
        loaded = build()
        autopar.load(tmp_path / folder, loaded, None if folder == "exported" else sgd(loaded.parameters()))
        assert_close(dict(autopar.state_dict(loaded)), expected)
