"""DeepSpeed's and Accelerate's configurations, as strategies."""

import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopar import Strategy, StrategyError
from autopar.strategy import as_strategy

DEEPSPEED = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": 8,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "fp16": {"enabled": False, "loss_scale_window": 1000},
    "communication_data_type": "fp32",
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}},
    "curriculum_learning": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 2**22,
        "allgather_bucket_size": "auto",
        "sub_group_size": 1e9,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none", "pin_memory": True},
    },
}
FROM_DEEPSPEED = Strategy(zero=3, compute_dtype="bf16", reduce_dtype="fp32", grad_bucket_mb=8)
LAUNCHER = "compute_environment: LOCAL_MACHINE\nnum_machines: 2\nnum_processes: 16\ndowncast_bf16: 'no'\n"


def read(given):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return as_strategy(given), "".join(str(warning.message) for warning in caught)


def test_deepspeeds_settings_are_mapped_or_named(tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps(DEEPSPEED))
    for source in (path, DEEPSPEED):
        strategy, said = read(source)
        assert strategy == FROM_DEEPSPEED
        named = [line[2:].partition(":")[0] for line in said.splitlines()[1:]]
        assert named == [
            *("gradient_accumulation_steps", "gradient_clipping", "optimizer", "curriculum_learning"),
            *("offload_optimizer", "Not needed"),
        ]
        assert "autopar.clip_grad_norm_" in said and said.endswith("sub_group_size.")
    assert read({"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}) == (Strategy(zero=2), "")
    assert read({"zero_optimization": True}) == (Strategy(zero=1), "")
    assert "torch.autocast" in read({"torch_autocast": {"enabled": True}})[1]


def test_autoep_becomes_an_expert_group():
    settings = {"enabled": True, "autoep_size": 4, "preset_model": "mixtral"}
    strategy, said = read({"expert_parallel": settings})
    assert strategy == Strategy(zero=0, expert=4) and said.endswith("Not needed: preset_model.")
    assert read({"expert_parallel": settings | {"enabled": False}})[0] == Strategy(zero=0)


def test_autotp_becomes_a_tensor_group_that_shares_a_batch():
    strategy, said = read({"zero_optimization": {"stage": 1}, "tensor_parallel": {"autotp_size": 4}})
    assert strategy == Strategy(zero=1, tensor=4, shared_batch=True) and "autopar.data_parallel" in said
    assert read({"tensor_parallel": {"autotp_size": 1}}) == (Strategy(zero=0), "")
    with pytest.raises(StrategyError, match="must be a number of ranks"):
        read({"tensor_parallel": {"autotp_size": 2.5}})


@pytest.mark.parametrize(
    ("text", "fields", "said"),
    [
        ("fsdp_config:\n  fsdp_version: 2", dict(zero=0), "set distributed_type to FSDP"),
        ("distributed_type: NO", dict(zero=0), "Not needed"),
        ("distributed_type: NO\ndynamo_backend: INDUCTOR\nfp16: true", dict(zero=0, backend="inductor"), "pass fp16"),
        (
            "distributed_type: FSDP\nfsdp_config:\n  fsdp_sharding_strategy: _HYBRID_SHARD_ZERO2\n"
            "  fsdp_ignored_modules: vision",
            dict(zero=2, shard_degree=8),
            "compile only the other modules",
        ),
        ("distributed_type: MULTI_GPU\nmixed_precision: bf16", dict(zero=0), "mixed_precision: pass bf16"),
        (
            "distributed_type: DEEPSPEED\nmixed_precision: fp16\ndeepspeed_config:\n  zero_stage: 3\n"
            "  offload_param_device: cpu\n  offload_optimizer_device: none",
            dict(zero=3, compute_dtype="fp16"),
            "offload_param_device: set offload=",
        ),
        (
            "distributed_type: FSDP\nmixed_precision: bf16\ndynamo_config:\n  dynamo_backend: INDUCTOR\n"
            "fsdp_config:\n  fsdp_reshard_after_forward: false\n  fsdp_activation_checkpointing: true",
            dict(zero=2, compute_dtype="bf16", recompute="full", backend="inductor"),
            "Not needed",
        ),
        (
            "Distributed-Type: fsdp\nfsdp_config:\n  FSDP_Sharding_Strategy: HYBRID_SHARD\n"
            "parallelism_config:\n  parallelism_config_tp_size: 2\n  parallelism_config_cp_size: 1",
            dict(zero=3, shard_degree=4, tensor=2, shared_batch=True),
            "parallelism_config_tp_size: each 2 ranks share a batch",
        ),
        (
            "distributed_type: FSDP\nparallelism_config:\n  parallelism_config_sp_size: 2\n"
            "  parallelism_config_dp_shard_size: 2",
            dict(zero=3, shard_degree=4, context=2),
            "parallelism_config_sp_size: each 2 ranks share a batch",
        ),
    ],
)
def test_accelerates_settings_are_mapped_or_named(tmp_path, text, fields, said):
    (path := tmp_path / "config.yaml").write_text(LAUNCHER + text)
    strategy, found = read(path)
    assert strategy == Strategy(**fields) and said in found and "cp_size" not in found


def test_accelerate_may_name_deepspeeds_file_and_yaml_may_hold_a_strategys_own_fields(tmp_path):
    (inner := tmp_path / "ds.json").write_text(json.dumps(DEEPSPEED))
    (path := tmp_path / "a.yml").write_text(
        f"distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: {inner}"
    )
    assert read(path)[0] == FROM_DEEPSPEED
    path.write_text("zero: 3\nopaque: [head]")
    assert read(path) == (Strategy(zero=3, opaque=["head"]), "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a [1]\nb: *a", "anchor"),
        ("zero: !!python/object/apply:os.getcwd []", "constructor"),
        ("zero: 1\nZERO: 2", "sets zero twice"),
        ("zero: [", "Cannot read"),
        ("distributed_type: XLA", "no counterpart"),
        ("zero_optimization: {stage: auto}", "0, 1, 2 or 3"),
        ("distributed_type: FSDP\nfsdp_config: 3", "table of settings"),
    ],
)
def test_bad_files_name_their_fault(tmp_path, text, message):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(StrategyError, match=message):
        as_strategy(path)


KEYS = st.sampled_from(
    [*DEEPSPEED, *DEEPSPEED["zero_optimization"], "enabled", "distributed_type", "fsdp_config", "parallelism_config"]
)
VALUES = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["auto", "fsdp", "deepspeed", "x"])


@given(st.dictionaries(KEYS, st.recursive(VALUES, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6)))
def test_any_settings_give_a_strategy_or_its_error(settings):
    try:
        assert isinstance(read({"fp16": {}} | settings)[0], Strategy)
    except StrategyError as error:
        assert str(error)
