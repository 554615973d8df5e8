"""The stock training loop, with a compiled model where it would have DDP, and sharded checkpoints."""

from __future__ import annotations

import functools
import itertools
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .. import api
from ..checkpoint import export, load, save
from ..checkpoint.state import innermost, random_state, set_random_state
from ..errors import CheckpointError, UsageError
from ..integrations._modules import move_to
from ..integrations._preparing import prepare_without_ddp, refuse_other_engines
from ..integrations._sharing import SharingAccelerator
from ..runtime.additions import WithWholeWeights
from ..runtime.model import find_forward, forward_of, reading
from ..runtime.sharded import ShardedTensor
from ..strategy import Strategy, as_strategy
from ..strategy.options import AutoStrategy
from ..torch_compat.modules import has_forward_hooks
from .arguments import refuse_unsupported

#: The folder, inside each `checkpoint-N`, that `autopar.save` writes.
_SHARDS = "autopar"
#: The attributes in which trainers keep a model that all ranks run on each batch, and that is not trained.
_FROZEN_MODELS = ("ref_model", "teacher_model")
#: The fields of a strategy that apply to such a model. The others need gradients, or name the trained model's modules.
_FOR_INFERENCE = ("compute_dtype", "backend", "timeout", "validate")
_FOR_GATHERS = ("zero", "shard_degree", "partition", "param_bucket_mb", "overlap", "prefetch", "param_streams")

NEEDS_ONE_STRATEGY = (
    "The Trainer needs either a strategy, as in strategy=autopar.Strategy(zero=3), "
    "or a model that autopar.compile returned, and not both."
)


class ShardedTrainer(transformers.Trainer):
    """What autopar changes in the `Trainer`. It stands right above that class, so a subclass's overrides come first."""

    _strategy: Strategy | None = None
    _example: Any = None
    #: The number of ranks that feed one batch.
    _sharers = 1
    _steps_per_sample: Any = None
    current_flos: float

    def create_accelerator_and_postprocess(self) -> None:
        forward = find_forward(getattr(self, "model", None))
        strategy = forward.engine.strategy if forward else self._strategy
        refuse_unsupported(self.args, strategy)
        super().create_accelerator_and_postprocess()
        refuse_other_engines(self.accelerator)
        if strategy and strategy.shared_batch:
            self.accelerator.__class__ = SharingAccelerator  # the stock Trainer takes no other class
            self.accelerator.follow(strategy)
            self._sharers = self.accelerator.sharers
            self.gather_function = functools.partial(
                self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
            )

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self._sharers

    def store_flos(self) -> None:
        self.current_flos /= self._sharers
        super().store_flos()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        loader = super().get_resumed_dataloader(dataloader, num_batches)
        return self.accelerator.dispatching_to_groups(loader) if self._sharers > 1 else loader

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        if self._sharers == 1:
            return super().evaluation_loop(*args, **options)
        self.accelerator.share_random_state()  # only rank 0 collates a stream, before this loop or in it
        output = super().evaluation_loop(*args, **options)
        self.accelerator.share_random_state()
        if output.num_samples:
            steps = math.ceil(output.num_samples / (self.args.eval_batch_size * self.accelerator.num_processes))
            self._steps_per_sample = steps / output.num_samples
        return output

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        self._recount_steps(logs)
        super().log(logs, *args, **options)

    def predict(self, *args: Any, **options: Any) -> Any:
        output = super().predict(*args, **options)
        self._recount_steps(output.metrics)
        return output

    def _recount_steps(self, metrics: dict[str, float]) -> None:
        """Correct the latest evaluation's steps per second, for which the stock `Trainer` counts ranks."""
        ratio, self._steps_per_sample = self._steps_per_sample, None
        for name in list(metrics) if ratio else ():
            if name.endswith("_samples_per_second"):
                metrics[name.removesuffix("samples_per_second") + "steps_per_second"] = round(metrics[name] * ratio, 3)

    def _compile_models(self) -> None:
        """Compile the model, and those that it is compared with. Call this when all constructors have run."""
        if self.model_init is None:
            strategy = forward_of(self._compiled()).engine.strategy
            for name in _FROZEN_MODELS:
                if isinstance(model := getattr(self, name, None), nn.Module) and not find_forward(model):
                    _compile(model, _for_inference(strategy))

    def _compiled(self) -> nn.Module:
        """Return the model, compiling it if need be."""
        if self._strategy is None and not find_forward(self.model):
            raise UsageError(NEEDS_ONE_STRATEGY)
        prepare_without_ddp(self.accelerator, self.model)
        if (strategy := self._strategy) and not find_forward(self.model):
            traced = self._example is None and _needs_example(self.model, strategy)
            strategy = _knowing_the_loop(strategy, self.args)
            _compile(self.model, strategy, self._first_batch() if traced else self._example)
        _generate_with_whole_weights(self.model)
        return self.model

    def _first_batch(self) -> Any:
        dataset = self.eval_dataset if self.train_dataset is None else self.train_dataset
        if dataset is None or isinstance(dataset, dict):
            raise UsageError("This strategy is planned on one batch. Give the Trainer a train_dataset, or example=.")
        size = self.args.per_device_train_batch_size
        streamed = isinstance(dataset, torch.utils.data.IterableDataset)
        with torch.random.fork_rng([]):  # a collator may mask at random
            rows = itertools.islice(dataset, size) if streamed else (dataset[i % len(dataset)] for i in range(size))
            batch = self._get_collator_with_removed_columns(self.data_collator)(list(rows))
        return dict(self._prepare_inputs(batch))

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self._compiled()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        move_to(model, device)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **options: Any
    ) -> Any:
        """Where only the model's own loss is read, have it build nothing else, such as the logits."""
        forward = find_forward(model)
        reads_more = return_outputs or self.label_smoother is not None or self.compute_loss_func is not None
        if forward is None or reads_more or has_forward_hooks(model) or has_forward_hooks(forward.engine.model):
            return super().compute_loss(model, inputs, return_outputs, *args, **options)
        forward.engine.only_loss = True
        try:
            return super().compute_loss(model, inputs, return_outputs, *args, **options)
        finally:
            forward.engine.only_loss = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:
            # The trainer's state is written last, so a folder without it is from a save that was cut short.
            states = Path(self.args.output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
            steps = {int(n): s.parent for s in states if (n := s.parent.name.partition("-")[2]).isdigit()}
            if not steps:
                raise CheckpointError(
                    f"{self.args.output_dir} holds no finished checkpoint. To start afresh, call train() with no "
                    f"resume_from_checkpoint."
                )
            resume_from_checkpoint = str(steps[max(steps)])
        return super().train(resume_from_checkpoint, *args, **options)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        shards = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}", _SHARDS)
        if not self.args.save_only_model:
            save(shards, model, self._own_optimizer(), {"scheduler": self.lr_scheduler.state_dict()})
        elif self.args.load_best_model_at_end:
            save(shards, model)
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()  # so that no rank looks for checkpoints while rank 0 writes or deletes

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Do nothing: `_save_checkpoint` saved them with the weights."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Only check the folder. The weights are loaded later with the optimizer, which does not exist yet."""
        if not Path(resume_from_checkpoint, _SHARDS).is_dir():
            raise CheckpointError(
                f"{resume_from_checkpoint} has no folder {_SHARDS!r} to resume from: another Trainer wrote it, "
                f"or save_only_model was set. To start from its weights, open it with from_pretrained."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        seeded = random_state(self.args.device)
        extra = load(Path(checkpoint, _SHARDS), self.model, self._own_optimizer())
        set_random_state(seeded, self.args.device)  # the stock loop shuffles first, and restores the saved state later
        self.lr_scheduler.load_state_dict(extra["scheduler"])

    def _load_best_model(self) -> None:
        load(Path(self.state.best_model_checkpoint, _SHARDS), self.model)
        self.accelerator.wait_for_everyone()

    def _own_optimizer(self) -> torch.optim.Optimizer:
        return innermost(self.optimizer)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Write what `from_pretrained` opens, without making the model whole. Collective."""
        model, folder = self._compiled(), Path(output_dir or self.args.output_dir)
        if hasattr(type(model), "active_peft_config") or getattr(model, "_hf_peft_config_loaded", False):
            self._save_adapters(model, str(folder))
        else:
            export(folder, model)
            if self.args.should_save:
                if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        self.accelerator.wait_for_everyone()

    def _save_adapters(self, model: Any, folder: str) -> None:
        from peft import get_peft_model_state_dict

        if any(config.is_prompt_learning for config in model.peft_config.values()):  # saving these runs their encoder
            with api.unsharded(model):
                return super()._save(folder)
        state = model.state_dict()
        wanted = {id(t) for name in model.peft_config for t in get_peft_model_state_dict(model, state, name).values()}
        with forward_of(model).engine.collectively():
            wholes: dict[str, Tensor] = {
                name: tensor.whole().clone()
                for name, tensor in state.items()
                if isinstance(tensor, ShardedTensor) and id(tensor) in wanted
            }
        super()._save(folder, state | wholes)


def _needs_example(model: nn.Module, strategy: Strategy) -> bool:
    """Whether `compile` must see a call. Real weights are split at the first, which a subclass may shape."""
    splits_meta = strategy.tensor * strategy.expert > 1 and any(parameter.is_meta for parameter in model.parameters())
    return strategy.pipeline > 1 or isinstance(strategy, AutoStrategy) or splits_meta


def _knowing_the_loop(strategy: Strategy, args: transformers.TrainingArguments) -> Strategy:
    """Tell an automatic strategy of the accumulation and the optimizer, unless they are pinned."""
    if not isinstance(strategy, AutoStrategy):
        return strategy
    optimizer = {"adamw_torch": "adamw-foreach", "sgd": "sgd"}.get(getattr(args.optim, "value", args.optim), "adamw")
    loop = {"assumed_accumulation": args.gradient_accumulation_steps, "assumed_optimizer": optimizer}
    return as_strategy(loop | strategy.to_dict())


def _for_inference(strategy: Strategy) -> Strategy:
    shards = strategy.zero == 3 and strategy.pipeline == 1
    names = _FOR_INFERENCE + _FOR_GATHERS * shards
    fields = {name: value for name, value in strategy.to_dict().items() if name in names}
    return as_strategy({"zero": 0, "offload": ["weights"] * (shards and "weights" in strategy.offload)} | fields)


def _compile(model: nn.Module, strategy: Strategy, example: Any = None) -> None:
    api.compile(model, strategy, example=example)
    _generate_with_whole_weights(model)


def _generate_with_whole_weights(model: nn.Module) -> None:
    """Make `generate` gather the weights once, so that each rank may produce as many tokens as it needs."""
    forward = forward_of(model)
    generate: Any = getattr(forward.engine.model, "generate", None)
    if generate and "generate" not in forward.added:
        forward.add("generate", WithWholeWeights(generate, functools.partial(reading, model)))
