"""In-place ops, on activations, views, buffers and tensors that share memory. The oracle is the plain model."""

import copy
import warnings

import pytest
import torch
from torch import Tensor, nn

import autopar
from tests.capture.support import Around, eager_modules
from tests.oracle import assert_close
from tests.ranks import on_ranks


def _statistic(x):
    return x.detach().mean((0, 1))


def chained(self, x):
    self.mean.mul_(0.9).add_(_statistic(x), alpha=0.1)
    return x - self.mean


def augmented(self, x):
    y = x - self.mean
    self.mean *= 0.9
    self.mean += 0.1 * _statistic(x)
    return y


def through_data(self, x):
    self.mean.data[1:].mul_(0.9).add_(_statistic(x)[1:])
    return x * self.mean


def through_lists(self, x):
    torch._foreach_mul_([self.mean[:2], self.mean[2:]], 0.5)
    torch.add(self.mean, _statistic(x), out=self.mean)
    return x - self.mean


@on_ranks(1)
def test_every_write_to_a_buffer_lands(rank):
    for function in (chained, augmented, through_data, through_lists):
        assert not eager_modules(function)


@on_ranks(1)
def test_a_norm_that_runs_twice_counts_twice(rank):
    def twice(self, x):
        return self.norm(self.norm(x.mT)).mT

    assert not eager_modules(twice, prepare=lambda model: model.middle.add_module("norm", nn.BatchNorm1d(4)))


@on_ranks(1)
def test_every_write_to_a_view_lands(rank):
    def running_sum(self, x):
        total = torch.ones_like(x)
        older = total[0]
        total[:2].mul_(0.5).add_(x[:2])
        return total * x + older

    def on_a_transpose(edit):
        def function(self, x):
            edit(x.transpose(1, 2))
            return x.view(-1, 4)

        return function

    edits = [lambda t: t.masked_fill_(t > 0.5, 0.0), Tensor.relu_, Tensor.tril_, lambda t: t[0].t_().mul_(2)]
    for function in (running_sum, *map(on_a_transpose, edits)):
        assert not eager_modules(function, lengths=(5, 7))


@torch.library.custom_op("autopar_tests::fill_gradients", mutates_args=("first", "second"))
def fill_gradients(tangent: Tensor, first: Tensor, second: Tensor | None, scale: float = 2.0) -> Tensor:
    first.copy_(tangent[..., :2] * scale)
    if second is not None:
        second.copy_(tangent[..., 2:] * 3)
    return tangent.sum()


fill_gradients.register_fake(lambda tangent, first, second, scale=2.0: tangent.new_empty(()))


@torch.library.custom_op("autopar_tests::halve", mutates_args=("tensors",))
def halve(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.div_(2)


class Attention(torch.autograd.Function):
    """Its backward has a kernel fill slices of an empty tensor, as flash-attn's does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        gradient = torch.empty_like(tangent)
        total = fill_gradients(tangent, gradient[..., :2], gradient[..., 2:])
        fill_gradients(tangent, gradient[..., :2], None, scale=5.0)
        return gradient + total.mul_(0.1)


@pytest.mark.slow
@on_ranks(1)
def test_custom_ops_that_write_are_compiled(rank):
    def function(self, x):
        halve([self.mean])
        return Attention.apply(x) + self.mean

    assert not eager_modules(function)
    assert not eager_modules(function, zero=3, recompute="full")


@torch.library.custom_op("autopar_tests::add_to_rows", mutates_args=("tensor",))
def add_to_rows(tensor: Tensor, stride: int, other: Tensor) -> None:
    tensor.as_strided((2,), (stride,)).add_(5)
    tensor.add_(other.sum())


@pytest.mark.slow
@on_ranks(1)
def test_a_custom_op_finds_a_view_s_strides_and_overlaps(rank):
    def writing(pick):
        def function(self, x):
            whole = x.detach().clone()
            written, other = pick(whole)
            add_to_rows(written, written.stride(0), other)
            return x * whole

        return function

    assert not eager_modules(writing(lambda whole: whole.chunk(2, -1)))
    assert eager_modules(writing(lambda whole: (whole[:2], whole))) == {"middle"}
    at_length_four = writing(lambda whole: (whole[:, :2], whole[:, -3:]))
    assert not eager_modules(at_length_four, lengths=(6, 7))
    assert eager_modules(at_length_four, lengths=(6, 7, 4)) == {"middle"}


@on_ranks(1)
def test_writes_that_no_graph_can_hold_run_eagerly(rank):
    def resizes(self, x):
        return x + torch.zeros(2).resize_(4).fill_(2)

    def writes_in_both_phases(self, x):
        self.mean.add_(1)
        if x.requires_grad:
            x.register_hook(lambda gradient: self.mean.mul_(0.5) is None or gradient)
        return x

    for function in (resizes, writes_in_both_phases):
        assert eager_modules(function) == {"middle"}


@on_ranks(1)
def test_a_write_is_seen_through_every_alias(rank):
    def function(self, x):
        self.mean.add_(1)
        return x + self.other

    def named_twice(model):
        model.middle.register_buffer("other", model.middle.mean)

    def viewed(model):
        model.middle.register_buffer("other", model.middle.mean[1:2])

    def apart(model):
        model.middle.register_buffer("other", torch.zeros(4))

    assert not eager_modules(function, prepare=named_twice)
    assert eager_modules(function, prepare=viewed) == {"middle"}
    assert not eager_modules(function, lambda model, step: step == 2 and apart(model), prepare=named_twice)
    assert eager_modules(function, lambda model, step: step == 2 and viewed(model), prepare=apart) == {"middle"}


@on_ranks(1)
def test_a_tensor_outside_the_model_is_written_once_in_each_call(rank):
    total = torch.zeros(4)

    def function(self, x):
        total.add_(1).mul_(2)
        return x + total

    assert not eager_modules(function, lambda _, step: step or total.zero_())
    assert eager_modules(function, lambda _, step: step or total.zero_(), opaque=["middle"])


@on_ranks(1)
def test_a_buffer_that_is_also_the_input(rank):
    class Adds(Around):
        def forward(self, x):
            self.middle.mean.add_(1)
            return super().forward(x)

    plain, model = Adds(lambda _, x: x), Adds(lambda _, x: x)
    model.load_state_dict(plain.state_dict())
    autopar.compile(model, {})
    for aliased in (False, True):
        assert_close(*(each(each.middle.mean if aliased else torch.ones(4)) for each in (model, plain)))


@on_ranks(1)
def test_eager_code_sees_what_traced_code_wrote(rank):
    class Reader(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.factor

    def prepare(model):
        torch.manual_seed(0)
        model.middle.reader = Reader(4, 4)
        model.middle.reader.register_buffer("factor", torch.ones(()))

    def function(self, x):
        self.reader.factor.add_(1)
        return self.reader(x)

    assert eager_modules(function, prepare=prepare, opaque=["middle.reader"]) == {"middle"}


class Draws(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.linear = draw, nn.Linear(6, 6)

    def forward(self, x):
        return self.draw(self.linear(x).permute(2, 0, 1) + 1)


DRAWS = [
    lambda x: nn.functional.dropout(x, 0.3),
    lambda x: nn.functional.dropout(x, 0.3, inplace=True),
    lambda x: nn.functional.alpha_dropout(x, 0.3, training=True),
    lambda x: x * torch.empty_like(x).bernoulli_(torch.full_like(x, 0.3)),
    lambda x: x * torch.empty_like(x).uniform_() + torch.empty_like(x).normal_(),
    lambda x: x * torch.empty_like(x).exponential_() + torch.empty_like(x).random_(9),
]


@pytest.mark.parametrize("index", range(len(DRAWS)))
@on_ranks(1)
def test_draws_into_a_permuted_tensor_are_eager_codes(rank, index):
    plain = Draws(DRAWS[index])
    model = autopar.compile(copy.deepcopy(plain), dict(validate=False))
    for shape in ((2, 5, 6), (3, 4, 6), (4, 7, 6)):
        x, outputs = torch.randn(shape), []
        for each in (plain, model):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="error", category=autopar.OpaqueWarning):
                outputs.append(each(x))
        torch.testing.assert_close(*outputs)
