"""`autopar.check` and `autopar check`."""

import copy
import json
import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar import ir
from autopar.capture.tracing import masks
from autopar.checking.subject import batch_for
from autopar.cli import main
from autopar.passes import registry
from autopar.torch_compat.tracing import is_tracing
from tests import models, ranks
from tests.capture.test_attention import MASKS, Attention, heads
from tests.passes.support import Tiny, batch, plugin, scratch_registry

VICTIM = "layers.1.0.bias"


@pytest.fixture(autouse=True)
def _leaves_no_process():
    torch.manual_seed(0)
    yield
    assert not multiprocessing.active_children()


def scaling(factor):
    def scale(plan):
        for graph in plan.graphs():
            if node := ir.gradients(graph).get(VICTIM):
                ir.apply_to(node, lambda gradient: gradient * factor)

    return scale


def compress(plan):
    for node in (node for graph in plan.graphs() for node in ir.reductions(graph)):
        ir.change_collective(plan, node, dtype=torch.bfloat16)


def test_a_sound_strategy_passes_and_changes_nothing():
    class Local(nn.Sequential):
        def forward(self, x):
            return {"logits": nn.functional.dropout(super().forward(x), 0.3)}

    model = Local(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = autopar.check(model, dict(zero=3), batch(), 3)
    assert result.difference <= result.tolerance < 1e-4
    assert "3 ranks" in str(result) and "Dropout was turned off" in str(result)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters()) and model[2].p == 0.5
    assert torch.equal(random_state, torch.get_rng_state()) and not dist.is_initialized()


def test_a_transformer_passes_in_bfloat16():
    model = models.gpt2(n_layer=1, attn_pdrop=0.1)
    result = autopar.check(
        model, dict(zero=0, compute_dtype="bf16", reduce_dtype="bf16"), models.padded_tokens(1, 0), 2
    )
    assert 1e-4 < result.difference < 2**-7 and len(result.notes) == 1


@pytest.mark.parametrize(("factor", "others"), [(2, ["compress", "idle"]), (1.001, []), (float("nan"), [])])
def test_a_wrong_gradient_is_traced_to_its_parameter_and_pass(factor, others):
    with (
        plugin(compress, "compress", after="insert_collectives"),
        plugin(scaling(factor), "scale"),
        plugin(lambda plan: None, "idle", after="plan_memory"),
        pytest.raises(autopar.CheckError, match=f"'scale' changes the gradient of {VICTIM}") as caught,
    ):
        autopar.check(Tiny(), dict(zero=2, passes=["scale", *others]), batch(), 2)
    assert (caught.value.parameter, caught.value.pass_name) == (VICTIM, "scale")


def test_a_wrong_refresh_of_weights_is_found():
    def spoil(plan):
        for node in ir.gathers(plan.programs[0].refresh):
            for operand in node.args[1:]:
                ir.apply_to(operand, lambda weight: weight * 1.1)

    with plugin(spoil), pytest.raises(autopar.CheckError, match=r"'plugin' changes .* the step"):
        autopar.check(Tiny(), dict(zero=1, passes=["plugin"]), batch(), 2)


@ranks.on_ranks(1)
def test_a_built_in_pass_at_fault_is_named_too(rank):
    """It runs in a new process: the patch reaches only forked ranks, and earlier tests may have ruled those out."""
    sound = registry._registry["overlap"].rewrite

    def faulty(plan):
        sound(plan)
        if plan.strategy.overlap:
            scaling(2)(plan)

    with scratch_registry(), pytest.raises(autopar.CheckError, match="'overlap' changes"):
        registry._registry["overlap"] = registry.Pass("overlap", faulty)
        autopar.check(Tiny(), dict(zero=1), batch(), 2)


@pytest.mark.parametrize(
    ("shared_batch", "world_size"), [(False, 2), (True, 2), pytest.param(True, 4, marks=pytest.mark.slow)]
)
def test_split_layers_pass(shared_batch, world_size):
    result = autopar.check(Tiny(), dict(tensor=2, shared_batch=shared_batch), batch(), world_size)
    assert result.difference <= result.tolerance < 1e-4 and not result.notes


def test_draws_that_cannot_be_turned_off_are_refused_where_layers_are_split():
    class Noisy(Tiny):
        def forward(self, x):
            return super().forward(x + torch.rand_like(x))

    with pytest.raises(autopar.UsageError, match="draws random numbers"):
        autopar.check(Noisy(), dict(tensor=2, shared_batch=True), batch(), 2)


@pytest.mark.slow
@ranks.on_ranks(1)
def test_a_fault_that_goes_with_tensor_is_blamed_on_the_split(rank):
    sound = registry._registry["overlap"].rewrite

    def faulty(plan):
        sound(plan)
        if plan.strategy.tensor > 1:
            scaling(2)(plan)

    with scratch_registry(), pytest.raises(autopar.CheckError, match="'split_layers' changes"):
        registry._registry["overlap"] = registry.Pass("overlap", faulty)
        autopar.check(Tiny(), dict(tensor=2, shared_batch=True), batch(), 2)


@ranks.on_ranks(1)
def test_a_mask_that_is_wrongly_dropped_is_named_too(rank):
    model, example = Attention(MASKS["anticausal"][0]), heads(0, 0)
    with (
        mock.patch.object(masks.Mask, "patterns", return_value=[masks.Pattern.CAUSAL]),
        pytest.raises(autopar.CheckError, match="'simplify_masks' changes"),
    ):
        autopar.check(model, dict(zero=0, overlap=False, grad_bucket_mb=0), example, 1)


def test_ranks_get_different_data_that_is_as_valid():
    example = models.padded_tokens(1, 0) | dict(position_ids=torch.arange(8)[None], x=torch.rand(3))
    first, second, third = (batch_for(((), example), rank)[1] for rank in range(3))
    torch.testing.assert_close(first, example)
    assert [k for k in example if torch.equal(second[k], third[k])] == ["attention_mask", "position_ids"]
    assert torch.isin(second["input_ids"], example["input_ids"]).all() and (second["x"] <= example["x"]).all()
    assert torch.equal(second["labels"] < 0, example["labels"] < 0)


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: os._exit(3), "Rank 1 of the check died"), (lambda: 1 / 0, "ZeroDivisionError")]
)
def test_a_rank_that_dies_or_raises_is_reported(fault, message):
    def rewrite(plan):
        if plan.trace and dist.is_initialized() and dist.get_rank():
            fault()

    with plugin(rewrite), pytest.raises(autopar.Error, match=message):
        autopar.check(Tiny(), dict(passes=["plugin"]), batch(), 2)


@pytest.mark.parametrize(
    ("model", "example", "world_size", "message"),
    [
        (Tiny(), batch(), 1024, "1 to 64 local ranks"),
        (Tiny().to("meta"), batch(), 2, "real weights"),
        (Tiny().requires_grad_(False), batch(), 2, "no step to check"),
        (Tiny(), batch() * float("nan"), 2, "not finite"),
        (Tiny(), batch(width=5), 2, "fails on the example"),
    ],
)
def test_what_cannot_be_checked_is_refused(model, example, world_size, message):
    with pytest.raises(autopar.UsageError, match=message):
        autopar.check(model, {}, example, world_size)


def _check_while_training(rank, world_size):
    model = autopar.compile(Tiny(), dict(zero=3))
    model(batch()).backward()
    result = autopar.check(Tiny(), dict(zero=3), batch(), 2) if rank == 0 else None
    model(batch()).backward()
    return result


def test_it_leaves_a_running_job_alone():
    assert ranks.run(2, _check_while_training)[0].world_size == 2


SCRIPT = """
from unittest import mock
import torch, autopar
print("started", flush=True)

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()

@autopar.register_pass("double")
def double(plan):
    for graph in plan.graphs():
        if node := autopar.ir.gradients(graph).get("bias"):
            autopar.ir.apply_to(node, lambda gradient: 2 * gradient)

torch.set_num_threads(2)
torch.ones(10**6).sum()  # a fork inherits a pool of threads that no longer exist
print(autopar.check(Net(256, 256), {}, torch.randn(256, 256), 2).world_size)
with mock.patch("autopar.checking.blame._has_gpu", lambda: True):
    try:
        autopar.check(Net(4, 4), {"passes": ["double"]}, torch.randn(2, 4), 2)
    except autopar.CheckError as error:
        print(error.parameter, error.pass_name)
"""


@pytest.mark.slow
def test_it_runs_from_a_script_without_a_guard_with_or_without_a_gpu(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.stdout.splitlines() == ["started", "2", "bias double"], done.stderr


def factory():
    return Tiny(), batch()


def test_the_command_prints_its_verdict_and_exits_by_it(capsys):
    command = ["check", "tests.test_check:factory", "--zero", "0", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["equal"] is True
    with plugin(scaling(2), "double"):
        assert main([*command, "--passes", "double"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out).items() >= {"equal": False, "parameter": VICTIM, "pass": "double"}.items()
    assert "2 times its norm" in err and "Traceback" not in err


def test_a_fault_of_the_trace_is_blamed_on_capture():
    class Stale(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean() * (2 if is_tracing() else 1)

    with pytest.raises(autopar.CheckError, match=r"^Capture changes the gradient of") as caught:
        autopar.check(Stale(4, 4), {}, torch.randn(2, 4), 2)
    assert caught.value.pass_name == "capture"
