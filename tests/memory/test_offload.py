"""Offload, on the imitation device: the results are DDP's, and every copy is waited for."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import autopar
from autopar import ir
from autopar.runtime.comm_context import CommContext
from tests import models, oracle
from tests.memory import heads
from tests.passes.support import columns_plugin, plugin
from tests.ranks import on_ranks, run
from tests.runtime import fake_device as simulated
from tests.runtime.fake_device import fake_device
from tests.tensor.layers import Blocks, both_kinds, fed, rows_of

SMALL = dict(grad_bucket_mb=0.0004, param_bucket_mb=0.0004, validate=False)
ALL = ["optimizer", "weights", "activations"]


@contextlib.contextmanager
def quick_device():
    with mock.patch.object(simulated, "DELAY_SECONDS", 0.002), fake_device() as device:
        yield device


def assert_equals_plain(rank, world_size, strategies, optimizer=oracle.sgd):
    losses, state = oracle.train_plain(heads.Tagger, heads.batches, world_size, optimizer)
    for strategy in strategies:
        with quick_device():
            torch.manual_seed(rank)
            model = autopar.compile(heads.Tagger(), SMALL | strategy)
            oracle.assert_close(oracle.train(model, heads.batches, rank, optimizer), losses[rank], strategy)
            oracle.assert_close(oracle.whole_state(model), state, strategy)


@on_ranks(2)
def test_training_equals_one_process(rank):
    strategies = [dict(zero=3, offload=ALL), dict(zero=1, offload=["optimizer"])]
    assert_equals_plain(rank, 2, [*strategies, dict(zero=3, offload=["optimizer"], partition="greedy_even")])


@on_ranks(1)
def test_one_rank_offloads_too(rank):
    strategies = [dict(zero=3, offload=ALL), dict(offload=["optimizer"]), dict(zero=3, offload=ALL, opaque=["layers"])]
    assert_equals_plain(rank, 1, strategies, oracle.adamw)


@pytest.mark.slow
@on_ranks(4)
def test_it_composes(rank):
    with columns_plugin(), heads.small_chunks():
        strategies = [
            dict(zero=3, shard_degree=2, offload=ALL, passes=["columns"], recompute="full"),
            dict(zero=2, hierarchical=2, offload=["optimizer", "activations"], overlap=False),
            dict(zero=3, pipeline=2, schedule="InterleavedZeroBubble", stages_per_rank=1, offload=ALL),
            dict(zero=3, pipeline=2, microbatches=4, offload=["optimizer"]),
        ]
        assert_equals_plain(rank, 4, strategies, oracle.adamw)


@pytest.mark.slow
@on_ranks(4)
def test_split_layers_are_offloaded(rank):
    strategies = [dict(tensor=2, zero=3, offload=ALL), dict(tensor=2, pipeline=2, offload=["activations"])]
    for strategy in both_kinds(strategies):
        feed = fed(rows_of, strategy)
        losses, state = oracle.train_plain(Blocks, feed, 4, oracle.adamw)
        with quick_device():
            torch.manual_seed(rank)
            model = autopar.compile(Blocks(), SMALL | strategy)
            oracle.assert_close(oracle.train(model, feed, rank, oracle.adamw), losses[rank], strategy)
            oracle.assert_close(oracle.whole_state(model), state, strategy)


def accumulating(model, module, rank):
    optimizer, seen = torch.optim.AdamW(module.parameters(), eps=1e-6), []
    module.head.bias.register_hook(lambda gradient: seen.append(gradient.clone()))
    for step in range(3):
        with model.no_sync():
            model(**heads.batches(step + 1, rank))["loss"].backward()
        loss = model(**heads.batches(step, rank))["loss"] + 0.1 * module.head.weight.square().sum()
        loss.backward()
        seen.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.3))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        with torch.no_grad():
            model(**heads.batches(0, rank))
            module.embedding.weight.mul_(0.9)
    return seen


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_clipping_accumulation_hooks_and_edits_equal_ddp(world_size):
    run(world_size, _equals_ddp)


def _equals_ddp(rank, world_size):
    compile = autopar.compile
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start():
            stack.enter_context(quick_device())

        with mock.patch.object(autopar, "compile", lambda *args: start() or compile(*args)):
            strategies = [SMALL | dict(zero=1, offload=["optimizer"]), SMALL | dict(zero=3, offload=ALL)]
            oracle.assert_equals_ddp(rank, heads.Tagger, accumulating, strategies)


@on_ranks(2)
def test_a_checkpoint_goes_to_and_from_an_offloaded_model(rank, tmp_path):
    def train(strategy, source, steps, target):
        torch.manual_seed(0)
        model = autopar.compile(heads.Tagger(), SMALL | strategy)
        optimizer = oracle.adamw(model.parameters())
        if source:
            autopar.load(tmp_path / source, model, optimizer)
        for step in steps:
            model(**heads.batches(step, rank))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        autopar.save(tmp_path / target, model, optimizer)
        return oracle.whole_state(model)

    train(dict(zero=2), None, [0], "first")
    with quick_device():
        train(dict(zero=3, offload=ALL), "first", [1], "second")
    found = train(dict(zero=1), "second", [2], "third")
    oracle.assert_close(found, oracle.train_plain(heads.Tagger, heads.batches, 2, oracle.adamw)[1])


@on_ranks(1)
def test_the_imitation_notices_a_host_or_a_stream_that_does_not_wait(rank):
    def faults(sabotage):
        with contextlib.suppress(AssertionError), quick_device() as device, sabotage(device):
            oracle.train(autopar.compile(heads.Tagger(), SMALL | dict(zero=3, offload=ALL)), heads.batches, 0, steps=1)
        return " ".join(device.faults)

    assert "on the host does not wait" in faults(lambda _: mock.patch.object(CommContext, "finish_copies"))
    assert "on compute does not wait" in faults(lambda device: mock.patch.object(device, "skips", lambda *_: True))


def plan_for(layers, **fields):
    with torch.device("meta"):
        model = models.llama(num_hidden_layers=layers, hidden_size=1024, intermediate_size=2816, use_cache=False)
    return autopar.plan(model, dict(zero=3) | fields, models.tokens(0, 0, 2, 2048), 2, hardware="h100")


def test_copies_are_dumped_overlapped_and_costed():
    plan = plan_for(4, offload=ALL)
    text, report = str(plan), autopar.explain(plan)
    for words in ("state=shard:rows+host", "to_device then all_gather", "(shard) then to_host", "stream=to_host"):
        assert words in text
    copies = [span for span in report.prediction.spans if span.track in ("to_host", "to_device")]
    assert report.exposed_communication_seconds < sum(span.seconds for span in copies) * 0.9
    weights = sum(parameter.nbytes for parameter in plan.parameters.values())
    assert report.memory.weights == report.memory.optimizer == 0 and report.host_bytes > 3 * weights / 2
    deeper = autopar.explain(plan_for(8, offload=ALL))
    assert deeper.peak_bytes < 1.001 * report.peak_bytes and deeper.host_bytes > 1.8 * report.host_bytes


def test_the_verifier_holds_values_to_their_memory():
    def skip_a_load(plan):
        for graph in plan.graphs():
            for node in ir.calls(graph, ir.ops.start):
                if ir.collective_of(node).stream == "to_device" and ir.collective_of(node).purpose == "activation":
                    (wait,) = node.users
                    next(iter(wait.users)).replace_all_uses_with(node.args[1])

    def keep_gradients(plan):
        for graph in plan.graphs():
            for node in ir.reductions(graph):
                results = tuple(replace(value, on_host=False) for value in ir.collective_of(node).results)
                ir.change_collective(plan, node, results=results)

    for sabotage in (skip_a_load, keep_gradients):
        with plugin(sabotage), pytest.raises(autopar.VerificationError, match="placements agree"):
            autopar.plan(
                heads.Tagger(), dict(zero=3, offload=ALL, passes=["plugin"]), heads.batches(0, 0), 2, hardware="h100"
            )


@on_ranks(1)
def test_what_cannot_take_effect_is_an_error(rank):
    for fields, cause in [
        (dict(offload=["optimizer"]), "this model is for a CPU"),
        (dict(offload=["weights"], zero=2), "set zero=3"),
        (dict(offload=["optimizer"], zero=0), "set zero=1, 2 or 3"),
        (dict(offload=["activation"]), "Did you mean 'activations'"),
        (dict(offload="weights"), r"Write \['weights'\]"),
    ]:
        with pytest.raises(autopar.StrategyError, match=cause):
            autopar.compile(heads.Tagger(), fields)
    with pytest.raises(autopar.StrategyError, match="for a CPU"):
        autopar.plan(heads.Tagger(), dict(offload=["activations"]), heads.batches(0, 0), 2)
    with pytest.raises(autopar.CaptureError, match="no activation can be offloaded"):
        autopar.plan(
            heads.Tagger(), dict(offload=["activations"], opaque=[""]), heads.batches(0, 0), 2, hardware="a100"
        )
    assert autopar.Strategy(zero=3, offload=[" Weights", "optimizer"]).offload == ("optimizer", "weights")
