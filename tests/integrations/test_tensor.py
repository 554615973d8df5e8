"""The trainers with split layers or sequences, against the stock ones on as many ranks as there are batches."""

import os
import warnings

import accelerate
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader, IterableDataset

import autopar
from autopar.hf import Trainer, with_strategy
from autopar.integrations.accelerate import Accelerator
from autopar.strategy.options import sharers_of
from tests import models, oracle, ranks
from tests.eager.support import Block, Stack, in_order
from tests.experts.mixtures import family
from tests.hf.test_trainer import ARGUMENTS, rows

SHARED = dict(tensor=2, shared_batch=True)
COUNTING = dict(optim="sgd", learning_rate=0.1, max_grad_norm=0, include_num_input_tokens_seen="all")


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def masking(items):
    batch = hf.default_data_collator(items)
    return batch | dict(input_ids=batch["input_ids"] * (torch.rand(batch["input_ids"].shape) < 0.8))


def as_launched(world_size):
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(world_size), GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    os.environ.update(HF_HUB_OFFLINE="1")
    warnings.simplefilter("error", autopar.OpaqueWarning)


def assert_equals_stock(world_size, strategy, script, folder, *arguments):
    """Hold each rank's results against those of the stock rank that has its batch."""
    sharers = sharers_of(autopar.Strategy(**strategy))
    expected = ranks.run(world_size // sharers, script, None, folder / "stock", *arguments)
    for rank, found in enumerate(ranks.run(world_size, script, strategy, folder / "ours", *arguments)):
        oracle.assert_close(found, expected[rank // sharers], f"rank {rank}")


def weights_of(model, strategy):
    return oracle.whole_state(model) if strategy else model.state_dict()


def logged(trainer):
    def counts(key):
        return not any(word in key for word in ("time", "second"))

    return [{key: float(value) for key, value in entry.items() if counts(key)} for entry in trainer.state.log_history]


def with_trainer(rank, world_size, strategy, folder, cases):
    as_launched(world_size)
    results = {}

    def make(streams=False, routes=False, **arguments):
        torch.manual_seed(0)
        args = hf.TrainingArguments(str(folder), **ARGUMENTS | COUNTING | arguments)
        kind, cls = Stream if streams else list, with_strategy(hf.Trainer, strategy) if strategy else hf.Trainer
        model = family("mixtral", output_router_logits=False) if routes else models.llama(num_hidden_layers=1)
        # A resumed run draws other masks than one that was never stopped.
        return cls(model, args, hf.default_data_collator if routes else masking, kind(rows(19, 1)), kind(rows(7, 2)))

    for name, arguments in cases.items():
        trainer = make(**arguments)
        trainer.train()
        metrics, predicted = trainer.evaluate(), trainer.predict(rows(5, 3))
        ratios = [
            found[f"{prefix}_steps_per_second"] / found[f"{prefix}_samples_per_second"]
            for prefix, found in (("eval", metrics), ("test", predicted.metrics))
        ]
        results[name] = logged(trainer), torch.from_numpy(predicted.predictions), weights_of(trainer.model, strategy)
        results[name] += trainer.get_total_train_batch_size(trainer.args), [round(ratio * 35) for ratio in ratios]
        if arguments.get("routes") and not strategy:  # the stock Trainer resumes without the experts' weights
            results[name] += (weights_of(trainer.model, strategy),)
        elif "save_steps" in arguments:
            resumed = make(**arguments | dict(save_strategy="no"))
            resumed.train(str(folder / "checkpoint-2"))
            results[name] += (weights_of(resumed.model, strategy),)
    return results


def test_a_trainer_whose_ranks_share_a_batch_equals_one_process(tmp_path):
    assert_equals_stock(2, SHARED, with_trainer, tmp_path, dict(plain=dict(max_steps=2)))


@pytest.mark.slow
def test_a_trainer_of_two_groups_equals_two_ranks_and_resumes(tmp_path):
    saving = dict(save_strategy="steps", save_steps=2, max_steps=3)
    workers = dict(dataloader_num_workers=1, dataloader_multiprocessing_context="fork")
    cases = dict(
        grouped=dict(train_sampling_strategy="group_by_length", **workers, **saving),
        streamed=dict(streams=True, average_tokens_across_devices=False, **saving),
    )
    assert_equals_stock(4, SHARED | dict(zero=3, validate=False), with_trainer, tmp_path, cases)


@pytest.mark.slow
def test_a_trainer_with_own_batches_equals_ddp(tmp_path):
    assert_equals_stock(2, dict(tensor=2), with_trainer, tmp_path, dict(plain=dict(max_steps=2)))


@pytest.mark.slow
def test_a_trainer_of_an_expert_group_equals_ddp_and_resumes(tmp_path):
    cases = dict(saving=dict(routes=True, save_strategy="steps", save_steps=2, max_steps=3))
    assert_equals_stock(2, dict(expert=2), with_trainer, tmp_path, cases)


@pytest.mark.slow
def test_a_trainer_of_a_context_group_equals_one_process(tmp_path):
    cases = dict(accumulating=dict(max_steps=2, gradient_accumulation_steps=2))
    assert_equals_stock(2, dict(context=2, zero=3), with_trainer, tmp_path, cases)


@ranks.on_ranks(2)
def test_arguments_that_give_each_rank_its_own_batch_are_refused(rank, tmp_path):
    as_launched(2)
    refused = dict(train_sampling_strategy="batch_rebalance", dataloader_in_order=False, num_generations=2)
    for name, value in refused.items():
        args = hf.TrainingArguments(str(tmp_path), use_cpu=True)
        setattr(args, name, value)
        with pytest.raises(autopar.UsageError, match=r"cannot share a batch.*leave shared_batch and context out"):
            Trainer(models.llama(), args, strategy=SHARED)


def with_accelerate(rank, world_size, strategy, folder):
    as_launched(world_size)
    options = dict(cpu=True, gradient_accumulation_steps=2)
    accelerator = Accelerator(strategy=strategy, **options) if strategy else accelerate.Accelerator(**options)
    torch.manual_seed(0)
    model, data = Stack(in_order, 2, lambda: Block(inner=12)), torch.randn(21, 8)
    optimizer = oracle.sgd(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loaders = DataLoader(data, 2, shuffle=True), DataLoader(Stream(data), 2)
    model, optimizer, schedule, shuffled, streamed = accelerator.prepare(model, optimizer, schedule, *loaders)
    torch.manual_seed(rank)
    seen = []
    for loader in (shuffled, streamed, accelerator.skip_first_batches(streamed, 2)):
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(x))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            gathered = accelerator.gather_for_metrics(x), accelerator.gather_for_metrics(x[:, 0].tolist())
            seen.append((*gathered, accelerator.reduce(loss.detach()), accelerator.gather(loss.detach())))
    if strategy:
        with pytest.raises(autopar.UsageError, match="accelerator's own skip_first_batches"):
            next(iter(accelerate.skip_first_batches(streamed, 2)))
    return seen, schedule.get_last_lr(), weights_of(accelerator.unwrap_model(model), strategy)


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_accelerate_counts_a_group_as_one_process(tmp_path, world_size):
    assert_equals_stock(world_size, SHARED, with_accelerate, tmp_path)


def with_lightning(rank, world_size, strategy, folder):
    import lightning

    from autopar.integrations.fabric import AutoparFabricStrategy
    from autopar.integrations.lightning import AutoparStrategy
    from tests.integrations.test_lightning import Base

    class Module(Base):
        def __init__(self):
            super().__init__()
            self.first, self.second = (Stack(in_order, 1, lambda: Block(inner=12)) for _ in range(2))

        def loss(self, x):
            return self.first(x) + self.second(x)

        def training_step(self, x, index):
            self.log("rows", float(len(x)), reduce_fx="sum", sync_dist=True, on_step=False, on_epoch=True)
            return self.first(x) if index % 2 else self.loss(x)

    def jittered(items):
        return torch.stack(items) + torch.rand(8)

    as_launched(world_size)
    lightning.seed_everything(0, workers=True)
    model, data = Module(), torch.randn(22, 8)
    machine = dict(accelerator="cpu", devices=world_size)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
    how = AutoparStrategy(strategy) if strategy else "ddp_find_unused_parameters_true"
    trainer = lightning.Trainer(strategy=how, max_epochs=1, accumulate_grad_batches=2, **machine, **quiet)
    noisy = DataLoader(data, 3, shuffle=True, collate_fn=jittered, num_workers=1, multiprocessing_context="fork")
    trainer.fit(model, noisy, DataLoader(data[:10], 3))
    results = [dict(trainer.callback_metrics), [weights_of(part, strategy) for part in model.children()]]

    fabric = lightning.Fabric(strategy=AutoparFabricStrategy(strategy) if strategy else "ddp", **machine)
    fabric.launch()
    torch.manual_seed(0)
    model = Stack(in_order, 1, lambda: Block(inner=12))
    model, optimizer = fabric.setup(model, oracle.sgd(model.parameters()))
    for x in fabric.setup_dataloaders(DataLoader(data, 3)):
        optimizer.zero_grad()
        fabric.backward(loss := model(x))
        optimizer.step()
        results.append(loss.detach())
    if strategy and strategy.get("shared_batch"):
        with pytest.warns(UserWarning, match="all_gather has each batch's values 2 times"):
            fabric.all_gather(loss)
    return results


@pytest.mark.slow
def test_lightning_and_fabric_feed_a_group_one_batch(tmp_path):
    pytest.importorskip("lightning")
    assert_equals_stock(4, SHARED, with_lightning, tmp_path)
