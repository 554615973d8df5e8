"""Eager code that reaches around its layers: writes, other layers' weights, caches and transforms."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize

import autopar
from autopar.capture.checksums import checksums
from tests.cases.scripts import loop
from tests.eager.support import STAGES, Block, Stack, in_order, rows
from tests.eager.test_compiled_layers import compiled_layers, seeded, stack
from tests.oracle import assert_close, assert_equals_ddp, train, train_plain
from tests.ranks import on_ranks

RECOMPUTING = [strategy | dict(recompute="full") for strategy in (STAGES[0], STAGES[3])]


@given(st.integers(2, 40), st.integers(2, 300), st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
def test_a_checksum_sees_what_keeps_the_sum_of_the_bits(height, width, dtype):
    tensor = torch.randn(height, width, generator=torch.Generator().manual_seed(width)).to(dtype)
    edits = [tensor.neg(), tensor.roll(1, 0), tensor.roll(1, 1), tensor.flip(0), tensor.nextafter(tensor + 1)]
    own, again, *others = checksums([tensor, tensor.t().contiguous().t(), *edits]).tolist()
    assert own == again and own not in others


class Queue(Block):
    def __init__(self):
        super().__init__()
        self.queue = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            self.queue.copy_(self.queue.roll(1))
        return super().forward(x) * self.queue.clone()


@on_ranks(2)
def test_a_write_that_only_moves_elements_is_kept(rank):
    assert_equals_ddp(rank, functools.partial(Stack, in_order, 2, Queue), loop(rows), STAGES[3:], opaque=True)


class Shifted(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(8))

    def forward(self, x):
        return super().forward(x + self.shift[None])


def fading(self, x):
    for layer in self.layers:
        x = layer(x)
        layer.shift.data.mul_(0.5)
    return x


def adding_in_place(self, x):
    x = x.clone().requires_grad_() * 1
    for layer in self.layers:
        x += layer(x)
    return x


@pytest.mark.slow
@on_ranks(2)
def test_recomputation_reads_buffers_and_inputs_as_forward_found_them(rank):
    for route in (fading, adding_in_place):
        assert compiled_layers(assert_equals_ddp(rank, stack(route, Shifted), loop(rows), RECOMPUTING, opaque=True))

    def editing_before_backward(model, module, rank):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for step in range(3):
            loss = model(**rows(step, rank))
            module.layers[0].shift.data.add_(1)
            loss.backward()
            optimizer.step()

    assert_equals_ddp(rank, functools.partial(Stack, in_order, 3, Shifted), editing_before_backward, RECOMPUTING)


@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@pytest.mark.parametrize("eager", [False, True])
@on_ranks(1)
def test_recomputation_refuses_a_weight_that_was_edited_through_data(rank, eager):
    model = autopar.compile(stack()() if eager else Stack(in_order, 3), RECOMPUTING[0])
    for _ in range(2):
        model(**rows(0, rank)).backward()
    loss = model(**rows(0, rank))
    model.layers[0].up.bias.data.add_(1)
    with pytest.raises(autopar.UsageError, match=r"up.bias was edited through `.data`"):
        loss.backward()


class Neighbourly(Block):
    def forward(self, x):
        return super().forward(x) + self.project(x)


def with_neighbours():
    model = stack(block=Neighbourly)()
    for layer, other in zip(model.layers, reversed(model.layers)):
        layer.project = functools.partial(Block.forward, other)
    return model


@on_ranks(2)
def test_a_layer_that_reads_another_layers_weights_gives_them_their_gradient(rank):
    assert_equals_ddp(rank, with_neighbours, loop(rows), [STAGES[3], STAGES[3] | dict(validate=False)], opaque=True)


def drop_connect():
    block = Block()
    parametrize.register_parametrization(block.up, "weight", nn.Dropout(0.3))
    return block


def caching(self, x):
    with parametrize.cached():
        return in_order(self, in_order(self, x))


@on_ranks(2)
def test_cached_parametrizations_are_computed_once(rank):
    def script(model, module, rank):
        with parametrize.cached():
            return [model(**seeded(step, rank)).detach() for step in range(2)]

    assert_equals_ddp(rank, stack(caching, drop_connect), loop(seeded), [STAGES[0], STAGES[3]], opaque=True)
    assert_equals_ddp(rank, functools.partial(Stack, in_order, 2, drop_connect), script, STAGES[3:], opaque=True)


def func_grad(self, x):
    for layer in self.layers:
        x = x + 0.1 * torch.func.grad(lambda point, layer=layer: layer(point).sum())(x)
    return x


def func_jvp(self, x):
    for layer in self.layers:
        x = sum(torch.func.jvp(layer, (x,), (torch.ones_like(x),)))
    return x


def batched_gradients(self, x):
    x = x.clone().requires_grad_()
    y = in_order(self, x)
    (slopes,) = torch.autograd.grad(y, x, torch.ones(2, *y.shape), retain_graph=True, is_grads_batched=True)
    return y + slopes.sum(0)


def slimmed(self, x):
    for layer in self.layers:
        some = {"up.weight": layer.up.weight[:5], "up.bias": layer.up.bias[:5], "down.weight": layer.down.weight[:, :5]}
        x = layer(torch.func.functional_call(layer, some, x))
    return x


@pytest.mark.parametrize("route", [func_grad, func_jvp, batched_gradients, slimmed])
@on_ranks(2)
def test_transforms_equal_ddp(rank, route):
    assert_equals_ddp(rank, stack(route), loop(rows), [STAGES[0], STAGES[3]], opaque=True)
    if route in (func_grad, func_jvp):
        assert_equals_ddp(rank, functools.partial(Stack, route, 2), loop(rows), STAGES[3:], opaque=True)


class Lookup(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8, sparse=True)

    def forward(self, x):
        return super().forward(x) + self.table((x.detach()[:, 0] * 3).long().abs() % 10)


@on_ranks(2)
def test_a_sparse_table_in_a_layer_of_an_eager_model(rank):
    def plain_sgd(parameters):
        return torch.optim.SGD(parameters, 0.05)

    losses, _ = train_plain(stack(block=Lookup), rows, 2, plain_sgd)
    torch.manual_seed(0)
    with pytest.warns(autopar.OpaqueWarning):
        assert_close(train(autopar.compile(stack(block=Lookup)(), STAGES[3]), rows, rank, plain_sgd), losses[rank])


@on_ranks(1)
def test_dropout_on_a_transposed_input_is_no_false_alarm(rank):
    model = autopar.compile(nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8)), {})
    model(torch.randn(8, 6).t())
    assert "equal to eager code" in autopar.explain(model).validations[0]
