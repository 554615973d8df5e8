"""`autopar.integrations.accelerate.Accelerator` against the stock one under DDP."""

import functools
import os
import warnings

import accelerate
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import autopar
from autopar.integrations.accelerate import Accelerator
from tests import models, oracle, ranks
from tests.hf.test_trainer import rows


def prepared(cls, count=24, make=models.gpt2, optimizer=oracle.adamw, **options):
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="2")
    warnings.simplefilter("error", autopar.OpaqueWarning)
    warnings.filterwarnings("error", "This compiled model is wrapped")
    accelerate.state.AcceleratorState._reset_state()
    accelerator = cls(cpu=True, **options)
    torch.manual_seed(0)
    model = make()
    optimizer = optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator, *accelerator.prepare(model, optimizer, schedule, DataLoader(rows(count, 1), 2))


def epoch(accelerator, model, optimizer, schedule, loader):
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            seen.append(loss.detach())
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return seen


def saved(accelerator, model, folder):
    accelerator.save_model(model, folder)
    accelerator.wait_for_everyone()
    return load_file(folder / "model.safetensors")


def ours(**strategy):
    return functools.partial(Accelerator, strategy=strategy)


@ranks.on_ranks(2)
def test_accumulation_clipping_and_checkpoints_equal_ddp(rank, tmp_path):
    def run(cls, name, resume=None):
        accelerator, model, *others = prepared(cls, gradient_accumulation_steps=2)
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel) == (cls is accelerate.Accelerator)
        if resume:
            accelerator.load_state(tmp_path / resume / "state")
        else:
            epoch(accelerator, model, *others)
            accelerator.save_state(tmp_path / name / "state")
        return epoch(accelerator, model, *others), saved(accelerator, model, tmp_path / name)

    expected = run(accelerate.Accelerator, "stock")
    oracle.assert_close(run(ours(zero=1), "1"), expected)
    oracle.assert_close(run(ours(zero=3), "3"), expected)
    oracle.assert_close(run(ours(zero=3), "from the stock one", resume="stock"), expected)
    oracle.assert_close(run(accelerate.Accelerator, "to the stock one", resume="3"), expected)


@pytest.mark.slow
@ranks.on_ranks(2)
def test_mixed_precision_equals_ddp(rank, tmp_path):
    def run(cls, precision):
        accelerator, model, *others = prepared(cls, 4, optimizer=oracle.sgd, mixed_precision=precision)
        return epoch(accelerator, model, *others), saved(accelerator, model, tmp_path)

    expected = run(accelerate.Accelerator, "bf16")
    oracle.assert_close(run(ours(zero=3), "bf16"), expected)
    assert abs(run(accelerate.Accelerator, "no")[0][1] - expected[0][1]) > oracle.TOLERANCE


@pytest.mark.slow
@ranks.on_ranks(2)
def test_uneven_inputs_are_joined(rank, tmp_path):
    def run(cls, block):
        settings = accelerate.DataLoaderConfiguration(even_batches=False)
        accelerator, model, *others = prepared(cls, 10, optimizer=oracle.sgd, dataloader_config=settings)
        with block(accelerator, model):
            seen = epoch(accelerator, model, *others)
        assert len(seen) == (6, 4)[rank]
        return seen, saved(accelerator, model, tmp_path)

    expected = run(accelerate.Accelerator, lambda _, model: model.join())  # the stock method does nothing on CPUs
    oracle.assert_close(run(ours(zero=3), lambda accelerator, model: accelerator.join_uneven_inputs([model])), expected)
