"""Offload and chunked products on torch's CUDA build, where an op that mixes host and device memory raises."""

import functools

import pytest
import torch

import autopar
from tests import models
from tests.null_gpu import log
from tests.null_gpu.test_loops import accumulate, evaluate, scale
from tests.null_gpu.training import SMALL, compiled, on_device, step, train
from tests.oracle import adamw, engine_of, sgd
from tests.runtime.stack import batches

pytestmark = pytest.mark.null_gpu

ALL = ["optimizer", "weights", "activations"]
LLAMA = dict(hidden_size=256, intermediate_size=704, num_attention_heads=4, vocab_size=32768, use_cache=False)


def loops(rank, strategies, folder):
    for index, strategy in enumerate(strategies):
        model, batch = compiled(strategy), on_device(batches(0, rank))
        dtype = torch.bfloat16 if "pipeline" in strategy else torch.float16
        scaled = functools.partial(scale, torch.amp.GradScaler(), dtype)
        for make, one_step in ((torch.optim.AdamW, accumulate), (sgd, evaluate), (adamw, scaled), (adamw, step)):
            optimizer = make(model.parameters())
            for _ in range(2):
                one_step(model, optimizer, batch)
        for parameter in model.parameters():
            state = optimizer.state[parameter].get("exp_avg", parameter)
            assert parameter.device == state.device == autopar.comm.local_device()
            assert state.local.is_cpu and (parameter.local.is_pinned() or not parameter.local.numel())
        with torch.no_grad():
            next(model.parameters()).normal_()
        autopar.save(folder / str(index), model, optimizer)
        autopar.load(folder / str(index), model, optimizer)
        assert bool(autopar.state_dict(model, optimizer)) == (rank == 0)
        if torch.distributed.get_world_size() == 1:
            torch.save((model.state_dict(), optimizer.state_dict()), folder / "whole.pt")
        with autopar.unsharded(model):
            assert all(parameter.is_cuda for parameter in model.parameters())
        step(model, optimizer, batch)


@pytest.mark.parametrize("world_size", [1, 2])
def test_loops_and_checkpoints_work_with_parts_on_the_host(gpus, world_size, tmp_path):
    strategies = [
        dict(zero=3, offload=ALL, compute_dtype="bfloat16", **SMALL),
        dict(zero=world_size, offload=["optimizer"]),
    ]
    if world_size > 1:
        strategies += [dict(pipeline=2, zero=3, offload=ALL), dict(tensor=2, zero=3, offload=ALL)]
    gpus.run(world_size, loops, strategies, tmp_path)


def peak(rank, layers, offload):
    with torch.device("meta"):
        model = models.llama(**LLAMA, num_hidden_layers=layers)
    tokens = functools.partial(models.tokens, length=2048)
    strategy = dict(zero=3, offload=offload, outputs=["loss"], compute_dtype="bfloat16")
    autopar.compile(model, strategy, example=on_device(tokens(0, rank)))
    optimizer, batch = adamw(model.parameters()), on_device(tokens(0, rank))
    step(model, optimizer, batch)
    assert engine_of(model).latest.trace.chunked and "equal to eager code" in autopar.explain(model).validations[0]
    torch.cuda.reset_peak_memory_stats()
    with log.recording() as events:
        step(model, optimizer, batch)
    return torch.cuda.max_memory_allocated(), autopar.explain(model).peak_bytes, len(log.of_kind("sync", events))


def test_with_everything_offloaded_the_peak_does_not_grow_with_depth(gpus):
    (shallow, predicted, _), (deep, _, syncs) = (gpus.run(2, peak, layers, ALL)[0] for layers in (4, 12))
    assert deep <= shallow + 2**17 and abs(shallow - predicted) < 0.1 * shallow + 2**26  # cuBLAS has workspaces
    assert syncs < 12


def without_syncs(rank, folder):
    model = compiled(dict(zero=3, offload=["activations"]), dump=folder / "dump")
    train(model, rank)
    with autopar.trace(model, folder / "trace.json"):
        step(model, adamw(model.parameters()), on_device(batches(0, rank)))


def test_offloading_activations_never_makes_the_host_wait(gpus, tmp_path):
    gpus.run(2, without_syncs, tmp_path)
    assert "to_host of activations" in (tmp_path / "trace.json").read_text()
    assert any("start(to_host" in path.read_text() for path in (tmp_path / "dump").rglob("*offload_activations.txt"))
