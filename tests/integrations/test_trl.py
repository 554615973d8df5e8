"""Subclasses of the `Trainer`, TRL's above all, against themselves under DDP."""

import os
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import autopar
from autopar.hf import with_strategy
from autopar.runtime.sharded import ShardedTensor
from tests import models, oracle, ranks
from tests.hf.test_trainer import ARGUMENTS, rows

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.slow

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, models.VOCABULARY))]
COMMON = ARGUMENTS | dict(max_steps=3, save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=3)
COMMON |= dict(bf16=False, report_to="none")


def tokenizer():
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def texts(seed, count, **columns):
    """A dataset whose columns have up to these many words."""
    generator = torch.Generator().manual_seed(seed)

    def text(most):
        length = int(torch.randint(2, most + 1, (), generator=generator))
        return "".join(f"{WORDS[index]} " for index in torch.randint(2, len(WORDS), (length,), generator=generator))

    return datasets.Dataset.from_list([{name: text(most) for name, most in columns.items()} for _ in range(count)])


def data(**columns):
    return dict(
        train_dataset=texts(1, 40, **columns), eval_dataset=texts(2, 8, **columns), processing_class=tokenizer()
    )


def sft(cls, model, folder, lora=False, **arguments):
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2) if lora else None
    args = trl.SFTConfig(folder, **COMMON, max_length=24, **arguments)
    return cls(trl.SFTTrainer)(model, args, peft_config=adapters, **data(text=12))


def dpo(cls, model, folder, **arguments):
    args = trl.DPOConfig(folder, **COMMON, **arguments)
    return cls(trl.DPOTrainer)(model, args=args, **data(prompt=5, chosen=6, rejected=6))


def grpo(cls, model, folder):
    def reward(completion_ids, **_):
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    stops = dict(eos_token_id=list(range(1, 20)))  # so that ranks stop at different lengths
    args = trl.GRPOConfig(
        folder, **COMMON, num_generations=2, max_completion_length=8, beta=0.1, generation_kwargs=stops
    )
    return cls(trl.GRPOTrainer)(model, reward, args, **data(prompt=5))


def history(trainer):
    def counts(key):
        return not any(word in key for word in ("time", "second", "flos"))

    return [{key: float(value) for key, value in entry.items() if counts(key)} for entry in trainer.state.log_history]


def finish(trainer, folder, resume=None):
    trainer.train(resume)
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    (weights,) = folder.glob("*.safetensors")
    return history(trainer), load_file(weights)


def assert_equals_ddp_and_resumes(rank, folder, build, strategies, **options):
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], HF_HUB_OFFLINE="1")
    warnings.simplefilter("error", autopar.OpaqueWarning)
    datasets.disable_progress_bars()
    if rank == 0:
        torch.manual_seed(0)
        models.llama(num_hidden_layers=1, pad_token_id=0, eos_token_id=1).save_pretrained(folder / "base")
    torch.distributed.barrier()

    def run(name, strategy=None, resume=None):
        torch.manual_seed(0)
        cls = (lambda stock: with_strategy(stock, strategy)) if strategy else (lambda stock: stock)
        trainer = build(cls, str(folder / "base"), str(folder / name), **options)
        return trainer, finish(trainer, folder / name, resume and str(folder / resume / "checkpoint-2"))

    stock, expected = run("stock")
    assert isinstance(stock.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert expected[0][1]["grad_norm"] > 0
    for index, strategy in enumerate(strategies):
        trainer, found = run(str(index), strategy)
        oracle.assert_close(found, expected, strategy)
    oracle.assert_close(run("resumed", strategies[-1], str(index))[1][1], run("stock again", None, "stock")[1][1])
    return trainer


@pytest.mark.parametrize("options", [{}, dict(packing=True, lora=True)], ids=["padded", "packed with LoRA"])
@ranks.on_ranks(2)
def test_sft(rank, tmp_path, options):
    assert_equals_ddp_and_resumes(rank, tmp_path, sft, [dict(zero=3)], **options)


@ranks.on_ranks(2)
def test_dpo_shards_its_reference_model(rank, tmp_path):
    options = dict(sync_ref_model=True, ref_model_sync_steps=2)
    trainer = assert_equals_ddp_and_resumes(rank, tmp_path, dpo, [dict(zero=3)], **options)
    assert all(isinstance(p, ShardedTensor) and p.at_hand() is None for p in trainer.ref_model.parameters())


@ranks.on_ranks(2)
def test_grpo(rank, tmp_path):
    assert_equals_ddp_and_resumes(rank, tmp_path, grpo, [dict(zero=1), dict(zero=3)])


@ranks.on_ranks(2)
def test_seq2seq_generates_and_a_subclass_keeps_its_overrides(rank, tmp_path):
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="2")

    class Noting(hf.Seq2SeqTrainer):
        def _save(self, output_dir=None, state_dict=None):
            self.noted = output_dir
            super()._save(output_dir, state_dict)

    def run(cls, folder):
        torch.manual_seed(0)
        args = hf.Seq2SeqTrainingArguments(str(folder), **COMMON, predict_with_generate=True, generation_max_length=6)
        trainer = cls(models.t5(), args, train_dataset=rows(20, 1), eval_dataset=rows(7, 2))
        results = finish(trainer, folder), torch.from_numpy(trainer.predict(rows(5, 3)).predictions)
        assert rank or trainer.noted == str(folder)
        return results

    expected = run(Noting, tmp_path / "stock")
    oracle.assert_close(run(with_strategy(Noting, dict(zero=3)), tmp_path / "ours"), expected)


def test_only_a_trainers_class_is_taken():
    with pytest.raises(autopar.UsageError, match=r"subclass of transformers.Trainer"):
        with_strategy(torch.nn.Linear, {})
    with pytest.raises(autopar.UsageError, match="takes a strategy already"):
        with_strategy(autopar.hf.Trainer, {})
