"""Translates DeepSpeed's and Accelerate's configurations into a strategy's fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import StrategyError
from .units import MIB

_OF_DEEPSPEED = {
    *("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "bf16", "bfloat16", "fp16"),
    *("gradient_clipping", "gradient_accumulation_steps", "torch_autocast", "tensor_parallel", "expert_parallel"),
}
_OF_ACCELERATE = {"distributed_type", "compute_environment"}

_OPTIMIZER, _WEIGHTS = (f"set offload=[{what!r}], which uses host memory" for what in ("optimizer", "weights"))
_BATCH = "set it in the data loader, or as per_device_train_batch_size"
#: What to do for a setting that changes training, and that a strategy has no field for.
_INSTEAD = {
    "gradient_clipping": "call autopar.clip_grad_norm_ before each step, or set the trainer's max_grad_norm",
    "gradient_accumulation_steps": "accumulate in the loop and divide the loss, or set it in the trainer",
    "train_batch_size": _BATCH,
    "train_micro_batch_size_per_gpu": _BATCH,
    "optimizer": "build that optimizer in the script",
    "scheduler": "build that scheduler in the script",
    "activation_checkpointing": "keep the model's own checkpointing, or set recompute",
    "zero3_init_flag": 'build the model under `with torch.device("meta"):`',
    "stage3_prefetch_bucket_size": "set prefetch, which counts in layers",
    "torch_autocast": "call the model under torch.autocast, or set compute_dtype",
    "fp16": "pass fp16 to the Accelerator or trainer, or use autocast",
    "fsdp_ignored_modules": "autopar shards and averages every parameter; compile only the other modules",
    **dict.fromkeys(("offload_optimizer", "offload_optimizer_device", "cpu_offload"), _OPTIMIZER),
    **dict.fromkeys(("offload_param", "offload_param_device", "fsdp_cpu_offload", "fsdp_offload_params"), _WEIGHTS),
}
#: These tune how another library does what autopar does by itself, or are for its launcher.
_NEEDLESS = (
    *("allgather_partitions", "reduce_scatter", "contiguous_gradients", "round_robin_gradients", "sub_group_size"),
    *("stage3_", "steps_per_print", "wall_clock_breakdown", "zero_allow_untested", "zero_force_ds", "zero3_save"),
    *("fsdp_", "deepspeed_multinode", "deepspeed_host", "compute_environment", "debug", "machine_rank", "main_"),
    *("num_machines", "num_processes", "rdzv_", "same_network", "gpu_ids", "use_cpu", "enable_cpu_affinity", "tpu_"),
    *("tp_grain_size", "tp_overlap_comm"),
)
_FSDP_STAGES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2}


@dataclass
class Translation:
    """The fields that a configuration maps to, and what is left of it."""

    fields: dict[str, Any] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)

    def leave(self, settings: Mapping[str, Any]) -> None:
        """Note settings that map to no field. Those that are off, or left to the trainer, need no note."""
        for name, value in settings.items():
            if not _is_on(value) or (name, value) == ("gradient_accumulation_steps", 1):
                continue
            if name in _INSTEAD or not name.startswith(_NEEDLESS):
                self.advice.append(f"{name:.80}: {_INSTEAD.get(name, 'autopar has nothing like it; leave it out')}.")
            else:
                self.needless.append(f"{name:.80}")

    def compute_in(self, dtype: str) -> None:
        self.fields["compute_dtype"] = dtype
        if dtype == "float16":
            self.advice.append("fp16: scale the loss with torch.amp.GradScaler, or set the trainer's fp16.")

    def split_among(self, name: str, size: float, field: str = "tensor") -> None:
        """Note a tensor- or context-parallel size. Both libraries feed one batch to such a group."""
        if size != int(size) or size < 0:
            raise StrategyError(f"{name}={size} is not allowed: {name} must be a number of ranks.")
        if size > 1:
            self.fields |= {field: int(size), "shared_batch": True}
            self.advice.append(
                f"{name}: each {size:.0f} ranks share a batch. autopar's trainers see to that; in a loop of your own, "
                f"pick batches by autopar.data_parallel(model)."
            )

    def __str__(self) -> str:
        needless = [f"Not needed: {', '.join(self.needless)}."] if self.needless else []
        return "\n".join(f"- {line}" for line in (*self.advice, *needless))


def translate(settings: Mapping[str, Any], read: Callable[[str], Mapping[str, Any]]) -> Translation | None:
    """Return None unless these are another library's settings. `read` opens a file that they name."""
    found = Translation()
    if _OF_ACCELERATE & settings.keys():
        _accelerate(dict(settings), found, read)
    elif _OF_DEEPSPEED & settings.keys():
        _deepspeed(dict(settings), found)
    else:
        return None
    return found


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        switch = next((value[key] for key in ("enabled", "device") if key in value), None)
        return any(map(_is_on, value.values())) if switch is None else _is_on(switch)
    return bool(value) and _word(value) not in ("auto", "none", "no", "false")


def _table(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Take a nested table out of the settings."""
    table = settings.pop(name, None) or {}
    if not isinstance(table, Mapping):
        raise StrategyError(f"{name}={table!r:.200} is not allowed: {name} must be a table of settings.")
    return dict(table)


def _number(settings: dict[str, Any], name: str) -> float:
    """Take a number out of the settings. It is 0 if it is missing, or left to the trainer."""
    value = settings.pop(name, None)
    try:
        if (number := float(value) if _is_on(value) else 0) < 2**63:
            return number
    except (TypeError, ValueError):
        pass
    raise StrategyError(f"{name}={value!r:.200} is not allowed: {name} must be a number.")


def _stage(settings: dict[str, Any], name: str) -> int:
    if _word(settings.get(name)) == "auto" or (stage := _number(settings, name)) not in range(4):
        raise StrategyError(f"The ZeRO {name} must be 0, 1, 2 or 3.")
    return int(stage)


def _deepspeed(settings: dict[str, Any], found: Translation) -> None:
    for name, dtype in (("fp16", "float16"), ("bf16", "bfloat16"), ("bfloat16", "bfloat16")):
        if _is_on(_table(settings, name).get("enabled")):
            found.compute_in(dtype)
    if _is_on(wire := settings.pop("communication_data_type", None)):
        found.fields["reduce_dtype"] = _word(wire).replace("bfp16", "bf16")
    if isinstance(switch := settings.get("zero_optimization"), bool):  # the form before there were stages
        settings["zero_optimization"] = {"stage": int(switch)}
    zero, fields = _table(settings, "zero_optimization"), found.fields
    fields["zero"] = _stage(zero, "stage")
    if zero.pop("overlap_comm", None) is False:
        fields["overlap"] = False
    element = (2 if "compute_dtype" in fields else 4) / MIB
    if elements := _number(zero, "reduce_bucket_size"):
        fields["grad_bucket_mb"] = elements * element
    if (elements := _number(zero, "allgather_bucket_size")) and fields["zero"]:
        fields["param_bucket_mb"] = elements * element
    if (degree := _number(zero, "mics_shard_size")) > 1 and fields["zero"]:
        fields["shard_degree"] = int(degree)
    tensor = _table(settings, "tensor_parallel")
    found.split_among("autotp_size", _number(tensor, "autotp_size"))
    found.split_among("sequence_parallel_size", _number(settings, "sequence_parallel_size"), "context")
    experts = _table(settings, "expert_parallel")
    degree = _number(experts, "autoep_size")
    if degree != int(degree) or degree < 0:
        raise StrategyError(f"autoep_size={degree} is not allowed: autoep_size must be a number of ranks.")
    if experts.pop("enabled", False) is True and degree > 1:
        fields["expert"] = int(degree)
    found.needless += [f"{name:.80}" for name in experts if name in ("preset_model", "use_grouped_mm")]
    others = {name: value for name, value in experts.items() if name not in ("preset_model", "use_grouped_mm")}
    found.leave(settings | zero | tensor | others)


def _accelerate(settings: dict[str, Any], found: Translation, read: Callable[[str], Mapping[str, Any]]) -> None:
    kind, precision = _word(settings.pop("distributed_type", "no")), _word(settings.pop("mixed_precision", "no"))
    deepspeed, fsdp = _table(settings, "deepspeed_config"), _table(settings, "fsdp_config")
    sizes = _table(settings, "parallelism_config")
    found.split_among("parallelism_config_tp_size", _number(sizes, "parallelism_config_tp_size"))
    for name in ("parallelism_config_cp_size", "parallelism_config_sp_size"):
        found.split_among(name, _number(sizes, name), "context")
    if kind == "deepspeed":
        if named := deepspeed.pop("deepspeed_config_file", None):
            _deepspeed(dict(read(str(named))), found)
        else:
            found.fields["zero"] = _stage({"zero_stage": 2} | deepspeed, "zero_stage")
        found.leave({name: value for name, value in deepspeed.items() if name != "zero_stage"})
    elif kind == "fsdp":
        _fsdp(fsdp, settings, found)
    elif kind in ("no", "false") or kind.startswith("multi_"):  # YAML reads a bare NO as false
        found.fields["zero"] = 0
    else:
        raise StrategyError(f"distributed_type={kind:.80} has no counterpart. Write a strategy's own fields instead.")
    for engine, table in (("deepspeed", deepspeed), ("fsdp", fsdp)):
        if table and kind != engine:
            found.advice.append(f"{engine}_config: set distributed_type to {engine.upper()} for it to count.")
    if kind in ("deepspeed", "fsdp") and precision in ("bf16", "fp16"):
        found.compute_in("bfloat16" if precision == "bf16" else "float16")
    elif _is_on(precision):
        found.advice.append(f"mixed_precision: pass {precision:.20} to the Accelerator or trainer, or use autocast.")
    dynamo = {"dynamo_backend": settings.pop("dynamo_backend", None)} | _table(settings, "dynamo_config")
    if _word(dynamo.get("dynamo_backend")) == "inductor":
        found.fields["backend"] = "inductor"
    else:
        found.leave({"dynamo_backend": dynamo.get("dynamo_backend")})
    if (degree := _number(sizes, "parallelism_config_dp_shard_size")) > 1 and found.fields["zero"]:
        found.fields["shard_degree"] = int(degree) * found.fields.get("context", 1)
    sizes.pop("parallelism_config_dp_replicate_size", None)
    found.leave(settings | {name: size for name, size in sizes.items() if name.endswith("size") and size != 1})


def _fsdp(fsdp: dict[str, Any], launcher: Mapping[str, Any], found: Translation) -> None:
    given = fsdp.pop("fsdp_sharding_strategy", None), fsdp.pop("fsdp_reshard_after_forward", None)
    word = _word(next((value for value in given if value is not None), True)).removeprefix("_")
    others = {"true": "full_shard", "false": "shard_grad_op"} | {str(n): name for n, name in enumerate(_FSDP_STAGES, 1)}
    if (sharding := others.get(word, word)) not in _FSDP_STAGES:
        raise StrategyError(f"FSDP's sharding strategy {word:.80} is none of {', '.join(_FSDP_STAGES)}.")
    found.fields["zero"] = _FSDP_STAGES[sharding]
    if sharding.startswith("hybrid"):
        processes, machines = (_number(dict(launcher), name) for name in ("num_processes", "num_machines"))
        if machines and (degree := int(processes // machines) // found.fields.get("tensor", 1)) > 1:
            found.fields["shard_degree"] = degree
        else:
            found.advice.append(f"{sharding}: set shard_degree to the number of ranks in a node.")
    if _is_on(fsdp.pop("fsdp_activation_checkpointing", None)):
        found.fields["recompute"] = "full"
    found.leave(fsdp)
