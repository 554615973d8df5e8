"""`DeviceStreams` orders its streams by events alone, and needs every one of them."""

import functools
import multiprocessing.util
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.runtime.streams import DeviceStreams
from tests.oracle import assert_close, assert_equals_plain, engine_of, sgd, train, train_plain, whole_state
from tests.ranks import on_ranks
from tests.runtime import fake_device as simulated
from tests.runtime.fake_device import fake_device
from tests.runtime.stack import Stack, batches

SMALL = dict(grad_bucket_mb=0.0004, param_bucket_mb=0.0004)


def streams_of(device):
    return DeviceStreams(torch.device("cpu"), SimpleNamespace(check=lambda: None), device)


def copying(target, source):
    yield ()
    target.copy_(source)


def test_a_stream_is_late_and_freed_memory_is_poisoned(monkeypatch):
    monkeypatch.setattr(simulated, "DELAY_SECONDS", 0.5)
    with fake_device() as device:
        streams, source, target = streams_of(device), torch.ones(4), torch.zeros(4)
        event = streams.launch("side", copying(target, source))
        del source
        assert target.sum() == 0
        streams.wait(event, "a copy")
        assert target.isnan().all()
        assert sorted(fault.split(" on ")[0] for fault in device.faults) == [
            "aten.sum.default",
            "the reuse of freed memory",
        ]
        device.faults.clear()


def test_a_job_that_nobody_waits_for_still_precedes_the_reuse_of_its_memory():
    with fake_device() as device:
        source, target = torch.ones(4), torch.zeros(4)
        streams_of(device).launch("side", copying(target, source))
        del source
        assert target.sum() == 4


def test_a_job_that_fails_halfway_still_precedes_the_reuse_of_its_memory():
    def failing(target, source):
        yield from copying(target, source)
        raise torch.OutOfMemoryError

    with fake_device() as device:
        source, target = torch.ones(4), torch.zeros(4)
        with pytest.raises(torch.OutOfMemoryError):
            streams_of(device).launch("side", failing(target, source))
        assert target.sum() == 4


@on_ranks(1)
def test_exit_waits_for_the_transfers_of_a_model_that_is_gone(rank):
    simulated.DELAY_SECONDS = 0.2
    with fake_device() as device:
        source, target = torch.ones(4), torch.zeros(4)
        ticket = streams_of(device).launch("side", copying(target, source))
        multiprocessing.util._run_finalizers(1)
        assert ticket.done.reached.done()
        del ticket


@on_ranks(2)
def test_an_aborted_communicator_names_the_rank_at_fault(rank):
    def aborted():
        yield ()
        raise dist.DistBackendError("NCCL communicator was aborted")

    with fake_device():
        comm_context = engine_of(model := autopar.compile(Stack(1), {})).comm_context
        dist.barrier()  # or the fault may reach rank 0 while it is still compiling
        if rank:
            comm_context.control.fail(ValueError("no more data"))
        with pytest.raises(autopar.RankError, match=r"(?is)rank 1.*no more data"):
            comm_context.streams.launch("side", aborted())
        del model


@on_ranks(2)
def test_a_pipeline_compares_its_scales_on_the_device(rank):
    def gradients(model, scale):
        model.zero_grad()
        (model(**batches(0, rank))["loss"] * scale).backward()
        return [parameter.grad.local for parameter in model.parameters() if parameter.local.numel()]

    with fake_device() as device:
        model = autopar.compile(Stack(), dict(pipeline=2))
        with pytest.raises(autopar.UsageError, match=r"scales its loss by 1\.0 and rank 1 by 2\.0"):
            gradients(model, 1 + rank)
        expected = [gradient / 4 for gradient in gradients(model, 1)]
        device.host_reads.clear()
        found = gradients(model, 0.25)
        assert not device.host_reads
        assert_close(found, expected)

        streams = engine_of(model).comm_context.streams
        with mock.patch.object(streams, "read_later") as read_later:  # the host learns of the difference late
            found = gradients(model, 3 + rank)
        assert found and all(gradient.isnan().all() for gradient in found)
        dist.barrier()
        with pytest.raises(autopar.RankError, match=r"scales its loss by 3\.0 and rank 1 by 4\.0"):
            streams.read_later(*read_later.call_args.args)
            for _ in range(1000):
                time.sleep(0.01)
                engine_of(model).control.check()


class Counting(torch.nn.Module):
    """Writes to its buffer when told to, openly or through `.data`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor([0.0, torch.nan]))
        self.writes = None

    def forward(self, x):
        if self.writes:
            (self.count.data if self.writes == "hidden" else self.count).add_(1)
        return x * 2


@on_ranks(2)
def test_a_pipeline_compares_an_eager_modules_buffers_on_the_device(rank):
    model = Stack()
    model.layers.append(counting := Counting())
    with fake_device() as device:
        autopar.compile(model, dict(pipeline=2, opaque=["layers.2"]))
        model(**batches(0, rank))
        device.host_reads.clear()
        model(**batches(0, rank))
        assert not device.host_reads

        counting.writes = "openly"
        with pytest.raises(autopar.CaptureError, match=r"Forward changes layers\.2\.count"):
            model(**batches(0, rank))
        counting.writes = "hidden"
        with pytest.raises(autopar.RankError, match=r"Forward changes layers\.2\.count"):
            model(**batches(0, rank))
            for _ in range(1000):
                time.sleep(0.01)
                engine_of(model).control.check()


@on_ranks(2)
def test_recomputation_compares_weights_on_the_device(rank):
    with fake_device() as device:
        model = autopar.compile(Stack(), dict(zero=0, recompute="full"))
        model(**batches(0, rank))["loss"].backward()
        device.host_reads.clear()
        model(**batches(0, rank))["loss"].backward()
        assert not device.host_reads

        loss = model(**batches(0, rank))["loss"]
        for parameter in model.parameters():
            parameter.data.add_(1)
        with pytest.raises(autopar.Error, match=r"was edited through `\.data` after forward"):
            loss.backward()
            for _ in range(1000):
                time.sleep(0.01)
                engine_of(model).control.check()


def test_streams_have_priority_and_are_timed_by_events():
    with fake_device() as device:
        source, target, timers = torch.ones(4), torch.zeros(4), []
        streams_of(device).launch("side", copying(target, source), timers.append)
        assert timers[0]() > 0 and device.side_streams[0].priority < device.compute.priority


@on_ranks(2)
def test_pipelines_equal_one_process_when_streams_block_in_order(rank):
    """Under NCCL a send holds its stream until it is received, so two ends that disagree on the order would hang."""
    with fake_device():
        strategy = dict(pipeline=2, schedule="ZBVZeroBubble", microbatches=4)
        assert_equals_plain(rank, 2, functools.partial(Stack, 4), batches, [strategy], steps=2)


@pytest.mark.slow
@on_ranks(4)
def test_no_step_hangs_if_the_host_stops_at_each_transfer(rank):
    """CUDA may run streams one after the other, and waits for all of them when it loads a kernel or frees memory."""
    strategies = [dict(pipeline=4, schedule="Interleaved1F1B", microbatches=8)]
    strategies += [dict(pipeline=2, zero=3, schedule="ZBVZeroBubble"), dict(zero=3, shard_degree=2, **SMALL)]
    with fake_device() as device:
        device.holds_host = True
        assert_equals_plain(rank, 4, functools.partial(Stack, 8), batches, strategies, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [dict(zero=0, grad_bucket_mb=0.0004), dict(zero=2, **SMALL), dict(zero=3, **SMALL), dict(pipeline=2)],
    ids=["zero 0", "zero 2", "zero 3", "pipeline"],
)
@on_ranks(2)
def test_each_wait_of_a_step_is_needed(rank, strategy):
    """A wait node makes the compute stream wait for a stream; a start makes a stream wait for the compute stream."""
    with fake_device() as device:
        model = autopar.compile(Stack(3), strategy)
        optimizer = sgd(model.parameters())

        def step_without(skipped):
            waits = []

            def skips(stream, event):
                waits.append(SimpleNamespace(stream=stream, had=stream.clock.copy(), event=event, number=len(waits)))
                return len(waits) - 1 == skipped

            device.skips = skips
            train(model, batches, rank, lambda _: optimizer, steps=1)
            device.skips = lambda stream, event: False
            train(model, batches, rank, lambda _: optimizer, steps=1)  # reads what the first left in flight
            faults, device.faults = device.faults, []
            return faults, waits

        step_without(None)
        faults, waits = step_without(None)
        assert not faults
        needed = [wait.number for wait in waits if not _is_covered(wait, waits)]
        assert {waits[number].stream is device.compute for number in needed} == {True, False}
        counts = engine_of(model).control.all_gather_object("the test", len(needed))
        unnoticed = [number for number in needed if not step_without(number)[0]]
        for _ in range(max(counts) - len(needed)):
            step_without(None)
        assert not unnoticed, (unnoticed, needed, len(waits))


def _is_covered(wait, waits):
    """Whether its stream follows that event already, or will through a wait that comes before its next op."""
    ops_before = wait.had[wait.stream]
    later = [w for w in waits[wait.number + 1 :] if w.stream is wait.stream and w.had[w.stream] == ops_before]
    clocks = wait.had, *(other.event.clock for other in later)
    return any(clock[wait.event.stream] >= wait.event.last_op for clock in clocks)


@pytest.mark.slow
@on_ranks(2)
def test_training_goes_wrong_without_its_waits(rank):
    simulated.DELAY_SECONDS = 0.5  # in this rank's process; far longer than a step
    _, expected = train_plain(Stack, batches, 2, steps=2)
    for zero in range(4):
        with fake_device() as device:
            torch.manual_seed(0)
            model = autopar.compile(Stack(), dict(zero=zero))
            device.skips = lambda stream, event: stream.name == "compute"
            train(model, batches, rank, steps=2)
            device.synchronize()
            with pytest.raises(AssertionError):
                assert_close(whole_state(model), expected)
            assert device.faults
            device.faults.clear()
