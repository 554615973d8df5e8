"""Kernels that torch does not bring, and modules that run eagerly."""

import functools
import importlib
from unittest import mock

import pytest
import torch

from autopar.runtime.pipeline import scale
from tests.null_gpu import log
from tests.null_gpu.training import compiled, nccl_calls, train
from tests.runtime.stack import WIDTH, Stack

pytestmark = pytest.mark.null_gpu


def with_layer(layer):
    model = Stack()
    model.layers.insert(1, layer)
    return model


def launches(events, prefix):
    return sum(kernel["name"].startswith(prefix) for kernel in log.of_kind("kernel", events))


def launch_on_nothing(rank):
    kernels = importlib.import_module("tests.null_gpu.triton_kernels")
    kernels.double_kernel[(1,)](torch.empty(0, device="cuda"), torch.empty(8, device="cuda"), 8, 128)


def test_a_null_pointer_is_caught(gpus):
    with pytest.raises(AssertionError, match="launches double_kernel with a null pointer"):
        gpus.run(1, launch_on_nothing)


def count_launches(rank, how):
    kernels = importlib.import_module("tests.null_gpu.triton_kernels")
    make = functools.partial(with_layer, kernels.Doubling(how))
    strategies = dict(zero=3), dict(pipeline=2, microbatches=2)
    # The loss's scale reads as zero here, and around an eager custom function a pipeline accepts only one.
    with mock.patch.object(scale, "_check"):
        return [launches(train(compiled(strategy, make), rank), "double_kernel") for strategy in strategies]


@pytest.mark.parametrize("how", ["function", "triton_op", "writing"])
def test_a_triton_kernel_runs_once_in_each_forward_and_backward(gpus, how):
    """Each strategy takes two steady steps on two batches."""
    assert list(map(sum, zip(*gpus.run(2, count_launches, how)))) == [8, 8]


class Shifted(torch.nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("shift", torch.ones(WIDTH))

    def forward(self, x):
        return super().forward(x) + self.shift


def train_eagerly(rank):
    for strategy in (dict(zero=1), dict(zero=3), dict(zero=3, recompute="full"), dict(pipeline=2)):
        model = compiled(strategy | dict(opaque=["layers.1"]), functools.partial(with_layer, Shifted()))
        assert nccl_calls(train(model, rank))


def test_an_opaque_module_does_not_make_the_host_wait(gpus):
    gpus.run(2, train_eagerly)


def train_with_inductor(rank):
    assert launches(train(compiled(dict(zero=3, backend="inductor")), rank), "triton_")


@pytest.mark.parametrize("world_size", [2, 4])
def test_inductor_launches_its_triton_kernels(gpus, world_size):
    gpus.run(world_size, train_with_inductor)
