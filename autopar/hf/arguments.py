"""The `TrainingArguments` that cannot take effect under autopar."""

from __future__ import annotations

import os

import torch.distributed as dist
from transformers import TrainingArguments

from ..comm.discovery import discover
from ..errors import LaunchError, UsageError
from ..strategy import Strategy

_WAYS_OUT = {
    "deepspeed": "Pass that file as the strategy.",
    "fsdp": "The strategy shards the model, as in Strategy(zero=3).",
    "parallelism_config": "The strategy lays out the ranks, as in Strategy(shard_degree=8).",
    "use_liger_kernel": "It would replace the compiled forward. Patch the model before you make the Trainer.",
    "auto_find_batch_size": "Ranks cannot go on after one has run out of memory. Set per_device_train_batch_size.",
    "fp16_full_eval": "It casts the weights in place. Use Strategy(compute_dtype='float16').",
    "bf16_full_eval": "It casts the weights in place. Use Strategy(compute_dtype='bfloat16').",
    "ddp_bucket_cap_mb": "Use Strategy(grad_bucket_mb=...).",
    "save_on_each_node": "Each rank writes its part of one checkpoint, so output_dir must be shared by all nodes.",
    "enable_jit_checkpoint": "All ranks must save at the same step, which a signal does not ensure. Use save_steps.",
}


def refuse_unsupported(args: TrainingArguments, strategy: Strategy | None) -> None:
    def refuse(name: str, value: object, way_out: str) -> None:
        raise UsageError(f"Under autopar, the Trainer cannot honour {name}={value!r}. {way_out} Leave {name} out.")

    for name, way_out in _WAYS_OUT.items():
        if value := getattr(args, name, None):
            refuse(name, value, way_out)
    if args.ddp_broadcast_buffers is False:
        refuse("ddp_broadcast_buffers", False, "Buffers always follow rank 0.")
    if (optimizer := getattr(args.optim, "value", args.optim)).endswith(("lomo", "layerwise")):
        refuse("optim", optimizer, "It steps during backward, before the gradients are averaged.")
    if strategy and strategy.shared_batch:
        _refuse_unshareable(args)
    if args.n_gpu > 1:
        raise LaunchError(
            f"This one process would drive {args.n_gpu} GPUs. Start a process for each: "
            f"torchrun --nproc-per-node {args.n_gpu} SCRIPT."
        )
    launch = discover(os.environ)
    ranks = dist.get_world_size() if dist.is_initialized() else launch.world_size if launch else 1
    if args.world_size != ranks:
        raise LaunchError(
            f"{ranks} ranks are running, but TrainingArguments sees {args.world_size}, so they would all read the "
            f"same batches. On CPUs, pass use_cpu=True. Otherwise launch with torchrun or accelerate launch."
        )


def _refuse_unshareable(args: TrainingArguments) -> None:
    """Refuse what would give each rank of a tensor group a batch of its own."""
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        cause, way_out = "'batch_rebalance' deals rows to each rank", "Sample with 'group_by_length', or"
    elif getattr(args, "dataloader_in_order", True) is False:
        cause, way_out = "dataloader_in_order=False lets each rank take another batch first", "Leave that out, or"
    elif hasattr(args, "num_generations"):
        cause, way_out = (
            f"the trainer of a {type(args).__name__} samples completions on each rank",
            "Keep tensor if you like, and",
        )
    else:
        return
    raise UsageError(f"Ranks cannot share a batch, since {cause}. {way_out} leave shared_batch and context out.")
