"""Whatever one rank of a compiled model does, the others name it promptly, and then exit cleanly."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.cases.scripts import Net
from tests.comm.processes import outcomes
from tests.models import features
from tests.oracle import assert_close, sgd, train, train_plain, whole_state

LAYOUTS = {"zero0": dict(zero=0), "zero2": dict(zero=2), "zero3": dict(zero=3), "pipeline": dict(pipeline=2)}
TIMEOUT = 3


def layouts(*names):
    return pytest.mark.parametrize("strategy", [LAYOUTS[name] for name in names], ids=names)


def launch(function, strategy, *args, size=2, **options):
    return outcomes(size, function, strategy, *args, limit=60, **options)


class Job:
    """A compiled model after its first step, so that tracing is no part of what is timed."""

    def __init__(self, rank, strategy, **more):
        torch.manual_seed(0)
        self.rank, self.model, self.steps = rank, autopar.compile(Net(), strategy | more), 0
        self.optimizer = sgd(self.model.parameters())
        self.step()
        dist.barrier()

    def step(self, midway=None, update=None):
        loss = self.model(**features(self.steps, self.rank))
        if midway:
            midway()
        loss.backward()
        (update or self.optimizer.step)()
        self.optimizer.zero_grad()
        self.steps += 1

    def train(self):
        for _ in range(3):
            self.step()


def refusal(*actions, within=(0, 10)):
    began = time.monotonic()
    with pytest.raises(autopar.RankError) as caught:
        for action in actions:
            action()
    assert within[0] <= time.monotonic() - began < within[1], caught.value
    return str(caught.value)


def assert_all_say(messages, pattern):
    assert messages
    for message in messages:
        assert re.search(pattern, message, re.DOTALL), message
        assert re.search(r"What each rank was doing:\n  ranks? 0", message), message


def skip_step(job):
    job.step(update=lambda: None)


def clip(job):
    job.step(update=lambda: (autopar.clip_grad_norm_(job.model, 1.0), job.optimizer.step()))


def read_a_gradient(job):
    job.step(update=lambda: (job.model.layers[1].weight.grad.tolist(), job.optimizer.step()))


def unshard(job):
    whole_state(job.model)


def evaluation_mode(job):
    job.model.eval()


ODDITIES = {
    skip_step: r"step\(\) ran since the last backward is .*False on rank 0|refresh of weights on ranks? 1",
    clip: r"clipping\) on rank 0",
    read_a_gradient: "a gather of a sharded tensor on rank 0",
    unshard: "unsharded on rank 0",
    evaluation_mode: "training is .*False on rank 0",
}


def _rank_0_differs(rank, strategy, oddities):
    messages = []
    for oddity in oddities:
        job = Job(rank, strategy)
        messages.append(refusal(lambda: rank or oddity(job), job.train))  # noqa: B023
    return messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "size", "oddities"),
    [
        ("zero0", 2, [skip_step, evaluation_mode]),
        ("zero2", 3, [skip_step, clip, unshard]),
        ("zero3", 2, [skip_step, clip, read_a_gradient, unshard, evaluation_mode]),
        ("pipeline", 2, [skip_step, clip, unshard, evaluation_mode]),
    ],
)
def test_what_one_rank_does_alone_is_named_on_all(layout, size, oddities):
    for oddity, *messages in zip(oddities, *launch(_rank_0_differs, LAYOUTS[layout], oddities, size=size), strict=True):
        assert_all_say(messages, ODDITIES[oddity])


def _compile_differently(rank, strategy):
    model = Net()
    model.layers[1] = nn.Linear(32, 50, bias=not rank)
    return (
        refusal(lambda: autopar.compile(model, strategy)),
        refusal(lambda: autopar.compile(Net(), dict(zero=1) if rank else strategy)),
    )


@layouts("zero3", "pipeline")
def test_ranks_with_different_models_or_strategies_are_refused_by_compile(strategy):
    models, strategies = zip(*launch(_compile_differently, strategy))
    assert_all_say(models, r"layers.1.bias: \(50,\) torch.float32' on rank 0")
    assert_all_say(strategies, r"strategy\['(zero|pipeline)'\] is .* on rank 1")


def _uneven(rank, strategy):
    job = Job(rank, strategy)
    job.train()
    return None if rank else refusal(job.step)


@layouts("zero0", "zero2", "zero3", "pipeline")
def test_five_batches_against_four_are_uneven_steps(strategy):
    assert_all_say(launch(_uneven, strategy)[:1], "uneven steps: rank 1 finished")


def divide_by_zero():
    return 1 / 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def _struck(rank, strategy, culprit, fault):
    job = Job(rank, strategy, timeout=TIMEOUT if fault is stop else 60)
    if rank == culprit:
        job.step(midway=fault)
    return refusal(job.train, within=(TIMEOUT, TIMEOUT + 10) if fault is stop else (0, 10))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "size", "culprit", "fault"),
    [
        ("zero2", 2, 1, divide_by_zero),
        ("pipeline", 2, 0, divide_by_zero),
        ("zero0", 2, 1, die),
        ("zero3", 3, 0, die),
        ("pipeline", 2, 0, die),
        ("pipeline", 2, 1, die),
        ("zero3", 2, 0, stop),
        ("pipeline", 2, 1, stop),
    ],
)
def test_a_rank_that_raises_dies_or_stops_midway_through_a_step_is_named(layout, size, culprit, fault):
    said = {divide_by_zero: "raised an error.*ZeroDivisionError", die: "died", stop: "fell silent"}[fault]
    messages = launch(_struck, LAYOUTS[layout], culprit, fault, size=size, without=[culprit])
    assert_all_say(messages, f"^rank {culprit} {said}")


class Lookup(Net):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 8)

    def forward(self, ids):
        return super().forward(self.embed(ids))


def _bad_batch(rank, strategy):
    model, ids = autopar.compile(Lookup(), strategy), torch.arange(4)
    model(ids).backward()
    try:
        model(ids + 4 * rank).backward()
    except (IndexError, autopar.RankError) as error:
        dist.barrier()  # the script catches the error and lives on, so only autopar can tell the others
        return str(error)


@pytest.mark.parametrize(("layout", "reader"), [("zero3", 1), ("pipeline", 0)])
def test_an_error_between_transfers_reaches_the_ranks_that_wait_for_them(layout, reader):
    messages = launch(_bad_batch, LAYOUTS[layout])
    assert "index out of range" in messages.pop(reader)
    assert_all_say(messages, f"^rank {reader} raised an error.*IndexError")


def _evaluate_alone(rank, strategy):
    job, plain, batch, message = Job(rank, strategy, timeout=TIMEOUT), Net(), features(9, 0), None
    plain.load_state_dict(train_plain(Net, features, 2, steps=1)[1])
    with torch.no_grad():
        if rank == 0 and strategy == LAYOUTS["zero2"]:
            assert_close(job.model(**batch), plain(**batch))
        elif rank == 0:
            message = refusal(lambda: job.model(**batch), within=(TIMEOUT, TIMEOUT + 10))
    dist.barrier()
    return message if rank == 0 or strategy == LAYOUTS["zero2"] else refusal(job.train)


@pytest.mark.slow
@layouts("zero2", "zero3", "pipeline")
def test_evaluation_on_rank_0_alone_is_right_or_names_the_missing_ranks(strategy):
    messages = launch(_evaluate_alone, strategy)
    if strategy == LAYOUTS["zero2"]:
        assert messages == [None, None]
    else:
        assert_all_say(messages, r"^missing rank 1.*rank 1: .*test_faults.py:\d+, inside barrier")


def _slow(rank, strategy):
    def batches(step, rank):
        time.sleep(3.5 * (rank == step == 1))  # longer than an inquiry waits for an answer
        return features(step, rank)

    losses, state = train_plain(Net, features, 2)
    torch.manual_seed(0)
    model = autopar.compile(Net(), strategy | dict(timeout=20))
    assert_close((train(model, batches, rank), whole_state(model)), (losses[rank], state))


@pytest.mark.slow
@layouts("zero3", "pipeline")
def test_a_slow_rank_is_no_fault(strategy):
    assert launch(_slow, strategy) == [None, None]
