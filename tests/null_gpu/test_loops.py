"""What a script does around its steps, on torch's CUDA build."""

import contextlib
import functools
import gc

import pytest
import torch
import torch.distributed as dist

import autopar
from tests import models
from tests.null_gpu import log
from tests.null_gpu.training import SMALL, compiled, nccl_calls, on_device, train
from tests.oracle import adamw, engine_of, loss_of
from tests.runtime.stack import Stack, batches

pytestmark = pytest.mark.null_gpu

STRATEGIES = [dict(zero=0), dict(zero=1), dict(zero=3, **SMALL), dict(pipeline=2)]


def accumulate(model, optimizer, batch):
    for context in (autopar.no_sync(model), contextlib.nullcontext()):
        with context:
            (loss_of(model(**batch)) / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def scale(scaler, dtype, model, optimizer, batch):
    with torch.autocast("cuda", dtype):
        loss = loss_of(model(**batch))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    autopar.clip_grad_norm_(model, 1.0, float("inf"))
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def evaluate(model, optimizer, batch):
    with torch.no_grad():
        model(**batch)
    loss_of(model(**batch)).backward()
    optimizer.step()
    optimizer.zero_grad()


def loop(rank):
    for strategy in STRATEGIES:
        model = compiled(strategy)
        assert nccl_calls(train(model, rank, step=accumulate))
        dtype = torch.bfloat16 if "pipeline" in strategy else torch.float16  # a pipeline refuses float16
        assert nccl_calls(train(model, rank, step=functools.partial(scale, torch.amp.GradScaler(), dtype)))
        assert nccl_calls(train(model, rank, step=evaluate, optimizer=torch.optim.AdamW(model.parameters())))


@pytest.mark.parametrize("world_size", [2, 4])
def test_accumulation_loss_scaling_evaluation_and_unfused_optimizers(gpus, world_size):
    gpus.run(world_size, loop)


def resume(rank, folder):
    def started(strategy):
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(4)))
        example = on_device(batches(0, rank))["x"]
        model = autopar.compile(model, strategy, example=dict(input=example), loss_fn=lambda output, _: output.mean())
        assert all(parameter.device == torch.device("cuda", rank) for parameter in model.parameters())
        return model, adamw(model.parameters())

    def inputs(step, rank):
        return dict(input=batches(step, rank)["x"])

    strategies = [dict(zero=3), dict(pipeline=2), dict(zero=1, partition="greedy_even")]
    for index, strategy in enumerate(strategies):
        model, optimizer = started(strategy)
        if index:
            assert autopar.load(folder / str(index - 1), model, optimizer) == {"step": index - 1}
            assert len(optimizer.state) == 8
        train(model, rank, inputs, optimizer=optimizer)
        if index % 2:
            autopar.save(folder / str(index), model, optimizer, extra={"step": index}, wait=False).result()
        else:
            autopar.save(folder / str(index), model, optimizer, extra={"step": index})
    with autopar.unsharded(model):
        assert model[0].weight.shape == (7, 7)


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_meta_model_is_initialised_saved_and_resumed(gpus, tmp_path, world_size):
    gpus.run(world_size, resume, tmp_path)


def choose(rank):
    strategy = autopar.Strategy.auto(pipeline="auto")
    model = compiled(strategy, functools.partial(Stack, 4), example=on_device(batches(0, rank)))
    assert nccl_calls(train(model, rank))
    assert autopar.explain(model).prediction.hardware.name == "Null H100 (calibrated)"


@pytest.mark.parametrize("world_size", [2, 4])
def test_an_automatic_strategy_calibrates_and_trains(gpus, world_size):
    gpus.run(world_size, choose)


def change_lengths(rank, strategy):
    """Two lengths make a symbolic capture. After that, a new one costs no wait, though its mask is looked at again."""

    def tokens(step, rank):
        return models.tokens(step, rank, rows=4, length=8 + step + rank * (step > 1))

    make = functools.partial(models.llama, num_hidden_layers=strategy.get("pipeline", 1))
    model = compiled(strategy | dict(compute_dtype="bfloat16"), make)
    train(model, rank, tokens, first=2, steady=3)
    assert any("flash_attention" in str(node.target) for node in engine_of(model).latest.trace.graph.nodes)


@pytest.mark.parametrize("strategy", [dict(zero=3), dict(pipeline=2, microbatches=4)], ids=["zero-3", "pipeline"])
def test_a_llama_keeps_flash_attention_as_lengths_change(gpus, strategy):
    gpus.run(2, change_lengths, strategy)


class Placed(Stack):
    def forward(self, x, device):
        return super().forward(x + torch.arange(x.shape[1], device=device))


def name_the_device(rank):
    def step(model, optimizer, batch):
        loss_of(model(**batch, device=batch["x"].device)).backward()

    assert nccl_calls(train(compiled(dict(pipeline=2), Placed), rank, step=step, first=2))


def test_a_pipeline_takes_each_ranks_own_device_as_an_argument(gpus):
    gpus.run(2, name_the_device)


def adopt_the_scripts_group(rank, eagerly):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank) if eagerly else None)
    dist.barrier(device_ids=[rank])
    for strategy in (dict(zero=3), dict(pipeline=2)):
        assert nccl_calls(train(compiled(strategy), rank))
    assert all(made["ordered"] for made in log.of_kind("communicator", log.events()))


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_script_may_start_nccl_itself(gpus, eagerly):
    gpus.run(4, adopt_the_scripts_group, eagerly)


def drop_a_model(rank):
    with log.recording() as first:
        train(compiled(dict(zero=3)), rank)
    gc.collect()
    with log.recording() as second:
        compiled(dict(zero=0))
    made = [event["name"] for event in log.of_kind("communicator", first)]
    assert made and made == [event["name"] for event in log.of_kind("destroyed", second)]


def test_the_next_compile_frees_a_dropped_models_communicators(gpus):
    gpus.run(2, drop_a_model)


def fail_on_one_rank(rank):
    with log.recording() as events:
        train(model := compiled(dict(zero=3)), rank)
        control = engine_of(model).control
        with pytest.raises(autopar.RankError, match="no more data"):
            control.check_equal("the end of training").result()
            if rank:
                control.fail(ValueError("no more data"))
            for _ in range(10_000):  # a header may overtake the report
                control.check_equal("another step").result()
    made, aborted = ({event["name"] for event in log.of_kind(kind, events)} for kind in ("communicator", "aborted"))
    assert len(made) > 2 and aborted == made


def test_a_fault_aborts_every_communicator_on_every_rank(gpus):
    gpus.run(2, fail_on_one_rank)


def some_ranks(rank):
    autopar.comm.init_distributed()
    group = dist.new_group([1, 2, 3])
    if rank:
        for strategy in (dict(zero=3), dict(pipeline=3)):
            assert nccl_calls(train(compiled(strategy, functools.partial(Stack, 3), process_group=group), rank))
        model = compiled(dict(zero=3), process_group=group)
        optimizer = adamw(model.parameters())
        with model.join():
            for index in range(rank):
                loss_of(model(**on_device(batches(index, rank)))).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert all(tensor.is_cpu for tensor in autopar.state_dict(model).values())


def test_a_process_group_with_uneven_inputs(gpus):
    gpus.run(4, some_ranks)
