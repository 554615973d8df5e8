"""A trace leaves a loader's thread alone."""

import queue
import random
import threading
import types

import pytest
import torch

from tests.capture.support import Around, captured


def loaded_while_tracing(step, function):
    """What a loader yields, once in each run of `function` and once afterwards, and the modules that run eagerly."""
    requests, answers, items = queue.SimpleQueue(), queue.SimpleQueue(), []

    def load():
        while requests.get():
            items.append(step())
            answers.put(None)

    def forward(_, x):
        requests.put(True)
        answers.get()
        return function(x)

    thread = threading.Thread(target=load)
    thread.start()
    try:
        found = captured(Around(forward), torch.ones(2, 4))
        forward(None, torch.ones(2, 4))
    finally:
        requests.put(False)
        thread.join()
    return items, set(found.opaque)


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(()).item()], ids=["python", "torch"])
def test_trying_an_opaque_module_takes_back_no_draw(draw):
    items, eager = loaded_while_tracing(draw, lambda x: x * 2 if x.sum() > 0 else x)
    assert eager == {"middle"}
    assert len(set(items)) == len(items) > 3


def test_an_object_that_both_use_keeps_the_loader_s_changes():
    data = types.SimpleNamespace(scale=2.0, position=0)

    def advance():
        data.position += 1
        return data.position

    assert loaded_while_tracing(advance, lambda x: x / data.scale) == ([1, 2], set())


@torch.library.custom_op("autopar_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)


def test_trying_an_opaque_module_takes_back_the_draws_of_its_custom_op():
    model = Around(lambda _, x: x + noisy(x.detach()) if x.sum() > -1e9 else x)
    x, before = torch.ones(2, 4), torch.get_rng_state()
    assert set(captured(model, x).opaque) == {"middle"}
    assert torch.get_rng_state().equal(before)
