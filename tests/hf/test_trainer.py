"""`autopar.hf.Trainer` against the stock one under DDP."""

import json
import os
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import autopar
from autopar.hf import Trainer
from tests import models, oracle, ranks

ARGUMENTS = dict(
    use_cpu=True,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=4,
    learning_rate=2e-3,
    adam_epsilon=1e-6,
    weight_decay=0.1,
    lr_scheduler_type="cosine",
    warmup_steps=1,
    max_grad_norm=0.5,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
)


def rows(count, seed):
    """Each has its own number of labels, so that a mean of means would be wrong."""
    ids = models.tokens(seed, 0, count)["input_ids"]
    return [
        dict(input_ids=row, labels=row.masked_fill(torch.arange(8) < index % 5, -100)) for index, row in enumerate(ids)
    ]


def lora():
    return peft.get_peft_model(models.llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=["norm"]))


def trainer_for(folder, strategy=None, make=models.llama, stock=False, **arguments):
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    warnings.simplefilter("error", autopar.OpaqueWarning)
    args = hf.TrainingArguments(str(folder), **ARGUMENTS | arguments)
    torch.manual_seed(0)
    data = dict(train_dataset=rows(20, 1), eval_dataset=rows(7, 2))  # neither fills its last step
    return hf.Trainer(make(), args, **data) if stock else Trainer(make(), args, strategy=strategy, **data)


def history(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]


def outcome(trainer, folder):
    trainer.train()
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    (weights,) = folder.glob("*.safetensors")
    predictions = torch.from_numpy(trainer.predict(rows(5, 3)).predictions)
    return history(trainer), predictions, load_file(weights)


def assert_equals_stock(folder, strategies, **arguments):
    stock = trainer_for(folder / "stock", stock=True, **arguments)
    expected = outcome(stock, folder / "stock")
    assert isinstance(stock.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert expected[0][0]["grad_norm"] > stock.args.max_grad_norm
    for index, strategy in enumerate(strategies):
        trainer = trainer_for(folder / str(index), strategy, **arguments)
        oracle.assert_close(outcome(trainer, folder / str(index)), expected, strategy)
    return trainer


@ranks.on_ranks(2)
def test_accumulation_clipping_schedule_evaluation_and_saved_model_equal_ddp(rank, tmp_path):
    strategies = [dict(zero=1, partition="greedy_even"), dict(zero=3)]
    trainer = assert_equals_stock(tmp_path, strategies, eval_strategy="steps", eval_steps=2)
    reopened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "1")
    oracle.assert_close(reopened.state_dict(), oracle.whole_state(trainer.model))


@pytest.mark.slow
@ranks.on_ranks(2)
def test_a_pipeline_equals_ddp_and_resumes(rank, tmp_path):
    arguments = dict(max_steps=3, eval_strategy="steps", eval_steps=3, save_strategy="steps", save_steps=2)
    whole = assert_equals_stock(tmp_path, [dict(pipeline=2)], **arguments)
    resumed = trainer_for(tmp_path / "resumed", dict(pipeline=2), max_steps=3)
    resumed.train(str(tmp_path / "0" / "checkpoint-2"))
    oracle.assert_close(oracle.whole_state(resumed.model), oracle.whole_state(whole.model))


@pytest.mark.slow
@ranks.on_ranks(2)
def test_gradient_checkpointing_and_label_smoothing_equal_ddp(rank, tmp_path):
    arguments = dict(activation_checkpointing=True, label_smoothing_factor=0.1, max_steps=2)
    assert_equals_stock(tmp_path, [dict(zero=3)], **arguments)


@pytest.mark.slow
@ranks.on_ranks(2)
def test_lora_equals_ddp_and_saves_only_its_adapter(rank, tmp_path):
    assert_equals_stock(tmp_path, [dict(zero=3)], make=lora, max_steps=2, max_grad_norm=0.01)


@pytest.mark.slow
@ranks.on_ranks(2)
def test_bf16_equals_ddp(rank, tmp_path):
    # One step: later, a weight that differs in its last bit may round to another bfloat16.
    arguments = dict(max_steps=1, warmup_steps=0, optim="sgd", learning_rate=0.1)
    # When traced, transformers repeats grouped key heads outside the attention kernel, which rounds once more.
    arguments["make"] = lambda: models.llama(num_key_value_heads=2)
    runs = []
    for how in (dict(stock=True, bf16=True), dict(strategy=dict(zero=3), bf16=True), dict(stock=True)):
        runs.append(trainer_for(tmp_path, **how, **arguments))
        runs[-1].train()
    oracle.assert_close(history(runs[1]), history(runs[0]))
    oracle.assert_close(oracle.whole_state(runs[1].model), runs[0].model.state_dict())
    assert history(runs[1])[0]["grad_norm"] != pytest.approx(history(runs[2])[0]["grad_norm"], abs=oracle.TOLERANCE)


@pytest.mark.slow
@ranks.on_ranks(2)
def test_resuming_repeats_the_uninterrupted_run(rank, tmp_path):
    arguments = dict(make=lambda: models.gpt2(resid_pdrop=0.1), save_strategy="steps", save_steps=1, save_total_limit=3)
    whole = trainer_for(tmp_path, dict(zero=3), **arguments)
    whole.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    whole.accelerator.wait_for_everyone()
    if rank == 0:  # as if these saves had been cut short
        for step in (3, 4):
            (tmp_path / f"checkpoint-{step}" / "trainer_state.json").unlink()
    resumed = trainer_for(tmp_path, dict(zero=3), **arguments | dict(save_strategy="no"))
    resumed.train(resume_from_checkpoint=True)
    assert history(resumed) == history(whole)
    torch.testing.assert_close(oracle.whole_state(resumed.model), oracle.whole_state(whole.model), atol=0, rtol=0)

    other = trainer_for(tmp_path, dict(zero=1, partition="use_order"), **arguments | dict(save_strategy="no"))
    other.train(str(tmp_path / "checkpoint-2"))
    oracle.assert_close(oracle.whole_state(other.model), oracle.whole_state(whole.model))
    with pytest.raises(autopar.CheckpointError, match="from_pretrained"):
        other.train(str(tmp_path))


@pytest.mark.slow
@ranks.on_ranks(2)
def test_the_best_model_comes_back_at_the_end(rank, tmp_path):
    def on_meta():
        with torch.device("meta"):
            return models.llama()

    arguments = dict(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1, save_total_limit=1)
    arguments |= dict(load_best_model_at_end=True, learning_rate=0.05, max_steps=3)
    trainer = trainer_for(tmp_path, make=lambda: autopar.compile(on_meta(), dict(zero=3)), **arguments)
    trainer.train()
    losses = [entry["eval_loss"] for entry in history(trainer) if "eval_loss" in entry]
    assert min(losses) < losses[-1] and trainer.evaluate()["eval_loss"] == min(losses)
    (kept,) = tmp_path.iterdir()
    assert json.loads((kept / "trainer_state.json").read_text())["best_metric"] == min(losses)


@ranks.on_ranks(2)
def test_options_that_cannot_work_are_refused(rank, tmp_path):
    refused = dict(auto_find_batch_size=True, bf16_full_eval=True, ddp_bucket_cap_mb=5)
    refused |= dict(ddp_broadcast_buffers=False, optim="lomo", fsdp=True, deepspeed={"zero_optimization": {}})
    for name, value in refused.items():
        args = hf.TrainingArguments(str(tmp_path), use_cpu=True)
        setattr(args, name, value)  # given to the constructor, some would start the library that they name
        with pytest.raises(autopar.UsageError, match=f"cannot honour {name}="):
            Trainer(models.llama(), args, strategy=dict(zero=3))
    with pytest.raises(autopar.UsageError, match="needs either a strategy"):
        trainer_for(tmp_path)
    with pytest.raises(autopar.CheckpointError, match="no finished checkpoint"):
        trainer_for(tmp_path, dict(zero=3)).train(resume_from_checkpoint=True)
    if not torch.cuda.is_available():
        with pytest.raises(autopar.LaunchError, match="use_cpu=True"):
            trainer_for(tmp_path, dict(zero=3), use_cpu=False)


@ranks.on_ranks(1)
def test_logits_are_left_out_only_of_the_calls_whose_loss_alone_is_read(rank, tmp_path):
    def withheld(trainer):
        trainer.train()
        return bool(oracle.engine_of(trainer.model).latest.trace.withheld)

    def make(**arguments):
        return trainer_for(
            tmp_path, dict(validate=False), lambda: models.llama(num_hidden_layers=1), max_steps=1, **arguments
        )

    trainer, watched = make(), make()
    assert withheld(trainer)
    assert trainer.model(**models.tokens(0, 0)).logits.isfinite().all()
    watched.model.register_forward_hook(lambda module, args, output: output.logits.sum() and None)
    assert not withheld(watched) and not withheld(make(label_smoothing_factor=0.1))
