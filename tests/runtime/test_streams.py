"""`DeviceStreams` orders its lanes by events alone, and needs every one of them."""

import functools
from types import SimpleNamespace

import pytest
import torch

import autopar
from autopar.runtime.streams import DeviceStreams
from tests.oracle import assert_close, assert_equals_plain, sgd, train, train_plain, whole_state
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


def test_a_lane_is_late_and_freed_memory_is_poisoned(monkeypatch):
    monkeypatch.setattr(simulated, "DELAY_SECONDS", 0.5)
    with fake_device() as device:
        streams, source, target = streams_of(device), torch.ones(4), torch.zeros(4)
        event = streams.launch("lane", copying(target, source))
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
        streams_of(device).launch("lane", copying(target, source))
        del source
        assert target.sum() == 4


def test_lanes_have_priority_and_are_timed_by_events():
    with fake_device() as device:
        source, target, timers = torch.ones(4), torch.zeros(4), []
        streams_of(device).launch("lane", copying(target, source), timers.append)
        assert timers[0]() > 0 and device.lanes[0].priority < device.compute.priority


@on_ranks(2)
def test_pipelines_equal_one_process_when_lanes_block_in_order(rank):
    """Under NCCL a send holds its lane until it is received, so two ends that disagree on the order would hang."""
    strategies = [
        dict(pipeline=2, schedule=schedule, microbatches=4) for schedule in ("Interleaved1F1B", "ZBVZeroBubble")
    ]
    with fake_device():
        assert_equals_plain(rank, 2, functools.partial(Stack, 4), batches, strategies, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("on_compute", [True, False], ids=["wait nodes", "starts"])
@on_ranks(2)
def test_each_wait_of_a_step_is_needed(rank, on_compute):
    """A wait node makes the compute stream wait for a lane; a start makes a lane wait for the compute stream."""
    with fake_device() as device:
        model = autopar.compile(Stack(3), dict(zero=3, **SMALL))
        optimizer = sgd(model.parameters())

        def step_without(skipped):
            waits = []

            def skips(stream, event):
                if (stream is device.compute) != on_compute:
                    return False
                waits.append(SimpleNamespace(stream=stream, ops_before=stream.clock[stream], clock=event.clock))
                return len(waits) - 1 == skipped

            device.skips = skips
            train(model, batches, rank, lambda _: optimizer, steps=1)
            device.synchronize()
            faults, device.faults = device.faults, []
            return faults, waits

        faults, waits = step_without(None)
        assert not faults
        needed = [number for number, wait in enumerate(waits) if not any(_covers(other, wait) for other in waits)]
        assert len(needed) >= 8, (needed, len(waits))
        unnoticed = [number for number in needed if not step_without(number)[0]]
        assert not unnoticed, (unnoticed, needed, len(waits))


def _covers(other, wait):
    """A lane runs in order. Of two waits for it with no op between them, the one for the later job does for both."""
    at_once = other is not wait and other.stream is wait.stream and other.ops_before == wait.ops_before
    return at_once and other.clock > wait.clock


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
