"""Gives a model what Accelerate adds to it, except DDP. The `Trainer` does that too."""

from __future__ import annotations

from typing import Any

from accelerate import Accelerator
from torch import nn

from ..errors import UsageError
from ..runtime.model import CompiledForward


def refuse_other_engines(accelerator: Any) -> None:
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or accelerator.parallelism_config:
        raise UsageError(
            "Accelerate is set up for DeepSpeed, FSDP or another kind of parallelism, whose work the strategy does. "
            "Launch with torchrun, and pass that configuration file as the strategy."
        )
    if (backend := accelerator.state.dynamo_plugin.backend) not in ("NO", "INDUCTOR"):
        raise UsageError(f"autopar compiles regions with Inductor, and not with {backend}. Leave that backend out.")


def prepare_without_ddp(accelerator: Any, model: nn.Module) -> None:
    """Let Accelerate add its autocast to a model. It then regards the model as prepared, and will not wrap it."""
    plugin, is_new = accelerator.state.dynamo_plugin, not getattr(model, "_is_accelerate_prepared", False)
    backend, plugin.backend = plugin.backend, type(plugin.backend).NO
    try:
        Accelerator.prepare_model(accelerator, model, device_placement=False, evaluation_mode=True)
    finally:
        plugin.backend = backend
    if isinstance(vars(model).get("_original_forward"), CompiledForward):
        del model._original_forward  # that reference would prevent copies of the model
    if backend == "INDUCTOR" and is_new:
        model.compile()
