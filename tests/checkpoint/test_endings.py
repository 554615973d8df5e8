"""However a job ends, by returning, by a signal or by an exception, what it saves is whole."""

import functools
import signal
import sys
import time
import weakref

import pytest
import torch

import autopar
from autopar.checkpoint import tensorfile
from autopar.distributed.signals import in_signal_handler
from tests import ranks
from tests.checkpoint.support import assert_same, batch, build, contents, train
from tests.comm.processes import outcomes
from tests.ranks import on_ranks


def _save_and_return(rank, path):
    model, optimizers = build(dict(zero=3))
    write = tensorfile.write
    tensorfile.write = lambda *args, **kwargs: time.sleep(0.5) or write(*args, **kwargs)
    autopar.save(path, model, optimizers, "last", wait=False)
    torch.distributed.destroy_process_group()


def test_a_child_of_multiprocessing_waits_for_its_last_background_save(tmp_path):
    outcomes(2, _save_and_return, tmp_path)
    assert autopar.load(tmp_path, *build()) == "last"


@pytest.fixture
def handle():
    earlier = signal.getsignal(signal.SIGTERM)

    def handle(handler):
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)

    yield handle
    signal.signal(signal.SIGTERM, earlier)


def test_every_form_of_handler_is_recognised_and_nothing_else(handle):
    seen, kept = [], []

    def resetting(number, frame):
        signal.signal(number, signal.SIG_IGN)
        seen.append(in_signal_handler())

    def deleting(number, frame):
        del number, frame
        seen.append(in_signal_handler())

    class Callable:
        def __call__(self, *args):
            (lambda: seen.append(in_signal_handler()))()

    for handler in (resetting, deleting, Callable(), functools.partial(Callable(), "first")):
        handle(handler)
    assert seen == [True] * 4

    handle(lambda *args: kept.append(args))
    Callable()(signal.SIGTERM, None)
    assert (seen[-1], in_signal_handler()) == (False, False)


def test_looking_for_a_handler_keeps_no_variable_alive():
    def loop(first, second):
        output = torch.ones(1)
        reference = weakref.ref(output)
        in_signal_handler()
        del output
        return reference()

    assert loop(1, 2) is None


@on_ranks(2)
def test_a_handler_is_refused_without_the_other_ranks_and_training_goes_on(rank, tmp_path):
    model, optimizers = build(dict(zero=3))
    train(model, optimizers, rank, [0])
    autopar.save(tmp_path, model, optimizers, "whole")
    refused = []

    def handler(number, frame):
        for call in (autopar.save, autopar.load, autopar.export, lambda _, model: autopar.unsharded(model)):
            with pytest.raises(autopar.UsageError, match=r"cannot run in a signal handler.*autopar\.Preemption"):
                call(tmp_path, model)
            refused.append(call)

    signal.signal(signal.SIGTERM, handler)
    if rank == 1:
        optimizers[0].register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    train(model, optimizers, rank, [1])
    assert len(refused) == 4 * rank
    assert autopar.load(tmp_path, model, optimizers) == "whole"


class Interrupted(torch.optim.SGD):
    def step(self):
        with torch.no_grad():
            self.param_groups[0]["params"][0].add_(1)
        if self.defaults.pop("leave", False):
            sys.exit()


@on_ranks(2)
def test_half_a_step_that_an_exception_left_is_not_saved(rank, tmp_path):
    model, optimizers = build(dict(zero=3), lambda model: [Interrupted(model.parameters())])
    hook = optimizers[0].register_step_post_hook(lambda *_: autopar.save(tmp_path, model, optimizers, "whole"))
    train(model, optimizers, rank, [0])
    hook.remove()
    optimizers[0].defaults["leave"] = rank == 1
    try:
        train(model, optimizers, rank, [1])
    except SystemExit:
        assert rank == 1
    for call in (autopar.save, autopar.export):
        with pytest.raises(autopar.CheckpointError, match=r"On rank 1: .* ended optimizer.step\(\) halfway"):
            call(tmp_path, model)
    assert autopar.load(tmp_path, model, optimizers) == "whole"
    autopar.save(tmp_path, model, optimizers)


def _preempted(rank, world_size, path, strategy, moment):
    expected, optimizers = build(strategy)
    train(expected, optimizers, rank, range(5))
    expected = contents(expected, optimizers)

    def at(now, step):
        if (rank, now, step) == (1, moment, 2):
            signal.raise_signal(signal.SIGTERM)

    model, optimizers = build(strategy)
    optimizers[0].register_step_pre_hook(lambda *_: at("step", step))
    with autopar.Preemption(model) as preemption:
        for step in range(5):
            model.zero_grad()
            loss = model(batch(step, rank))
            at("backward", step)
            loss.backward()
            optimizers[0].step()
            if preemption.requested():
                autopar.save(path, model, optimizers, step + 1)
                break
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    model, optimizers = build(strategy, seed=1)
    assert autopar.load(path, model, optimizers) == 3
    train(model, optimizers, rank, range(3, 5))
    assert_same(contents(model, optimizers), expected)


@pytest.mark.parametrize(("zero", "moment"), [(1, "step"), (3, "backward")])
def test_a_signal_to_one_rank_saves_after_that_step_on_all(tmp_path, zero, moment):
    ranks.run(2, _preempted, tmp_path, dict(zero=zero), moment)


def test_a_model_that_is_not_compiled_can_be_preempted():
    with autopar.Preemption(torch.nn.Linear(1, 1), [signal.SIGINT]) as preemption:
        assert not preemption.requested()
        signal.raise_signal(signal.SIGINT)
        assert preemption.requested() and preemption.requested()
