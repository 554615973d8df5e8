"""One short pass through each part of autopar that leans on torch. `make test-torches` runs it on every release."""

import functools
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar.hf import Trainer
from autopar.torch_compat import releases
from tests import models
from tests.cases.scripts import Net, loop
from tests.oracle import adamw, assert_close, assert_equals_ddp, assert_equals_plain, engine_of, train, whole_state
from tests.ranks import on_ranks

ROOT = Path(__file__).parents[1]
SMALL = dict(grad_bucket_mb=0.004, param_bucket_mb=0.004)


def growing(step, rank):
    return models.tokens(step, rank, rows=4, length=8 + step)


def test_the_readme_and_the_makefile_name_the_tested_releases():
    (major, oldest), (_, newest) = releases.OLDEST, releases.NEWEST
    listed = re.search(r"^TORCHES = (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert [each.rpartition(".")[0] for each in listed] == [f"{major}.{minor}" for minor in range(oldest, newest + 1)]
    assert f"torch {major}.{oldest} to {major}.{newest}" in (ROOT / "README.md").read_text()


@pytest.mark.slow
@on_ranks(2)
def test_a_llama_with_growing_sequences(rank):
    make = functools.partial(models.llama, num_hidden_layers=1)
    model = assert_equals_plain(rank, 2, make, growing, [dict(zero=3, recompute="selective", **SMALL)], adamw)
    assert autopar.explain(model).step_seconds > 0


@pytest.mark.slow
@on_ranks(2)
def test_a_split_pipeline_meets_a_third_length(rank):
    assert_equals_plain(rank, 2, models.llama, growing, [dict(pipeline=2, microbatches=4)])


@on_ranks(2)
def test_every_stage_clips_as_ddp_does(rank):
    script = loop(after_backward=lambda module, _: nn.utils.clip_grad_norm_(module.parameters(), 0.01))
    strategies = [dict(zero=0), dict(zero=1, partition="greedy_even"), dict(zero=2), dict(zero=3, **SMALL)]
    assert_equals_ddp(rank, Net, script, strategies)
    assert_equals_ddp(rank, Net, script, [dict(zero=3, opaque=["layers.1"]), dict(opaque=[""])], opaque=True)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(1)
def test_a_models_own_checkpoints_replay_dropout(rank, reentrant):
    def trained(compiled):
        torch.manual_seed(0)
        model = models.gpt2(n_layer=1, resid_pdrop=0.5, use_cache=False)
        model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
        model = autopar.compile(model, {}) if compiled else model
        return train(model, models.tokens, rank, steps=2), model.state_dict()

    assert_close(trained(True), trained(False))


@pytest.mark.slow
@on_ranks(1)
def test_inductor(rank):
    model = assert_equals_plain(rank, 1, Net, models.features, [dict(backend="inductor")], steps=2)
    assert engine_of(model).executor.regions.fuser.compilations


@on_ranks(2)
def test_a_meta_model_resumes_from_a_checkpoint(rank, tmp_path):
    first = autopar.compile(Net(), dict(zero=1))
    optimizer = adamw(first.parameters())
    train(first, models.features, rank, lambda _: optimizer, steps=1)
    autopar.save(tmp_path, first, optimizer)
    with torch.device("meta"):
        second = Net()
    resumed = adamw(autopar.compile(second, dict(zero=3)).parameters())
    autopar.load(tmp_path, second, resumed)
    train(first, models.features, rank, lambda _: optimizer, steps=1)
    train(second, models.features, rank, lambda _: resumed, steps=1)
    assert_close(whole_state(second), whole_state(first))


@on_ranks(2)
def test_the_trainer(rank, tmp_path):
    rows = [{name: ids[0] for name, ids in models.tokens(step, 0).items()} for step in range(8)]
    options = dict(output_dir=tmp_path, max_steps=2, per_device_train_batch_size=2, use_cpu=True, optim="sgd")
    options |= dict(learning_rate=0.1, save_strategy="no", report_to=[], disable_tqdm=True)

    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="2")

    def trained(trainer, **more):
        torch.manual_seed(0)
        model = models.llama(num_hidden_layers=1)
        trainer(model, transformers.TrainingArguments(**options), train_dataset=rows, **more).train()
        return model

    expected = trained(transformers.Trainer).state_dict()
    assert_close(whole_state(trained(Trainer, strategy=dict(zero=3))), expected)
