"""TRL's `SFTTrainer` under ZeRO-3. `DPOTrainer`, `GRPOTrainer` and other subclasses of `Trainer` take the same line."""

import datasets
import tiny
import tokenizers
import transformers
from trl import SFTConfig, SFTTrainer

import autopar
from autopar.hf import with_strategy

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(tiny.WORDS)}, "0"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in tiny.rows()])
args = SFTConfig("runs/trl", use_cpu=True, bf16=False, learning_rate=0.01, logging_steps=1, num_train_epochs=2)

Sharded = with_strategy(SFTTrainer, autopar.Strategy(zero=3))  # the one changed line
trainer = Sharded(tiny.model(), args, train_dataset=data, processing_class=tokenizer)
trainer.train()
trainer.save_model()
tiny.report([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
