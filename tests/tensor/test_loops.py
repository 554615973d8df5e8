"""What a script does around a model whose layers are split gives DDP's result, or a clear error on every rank."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn

import autopar
from tests import models
from tests.oracle import assert_close, assert_equals_ddp, sgd, train, whole_state
from tests.ranks import on_ranks

from .layers import Block, Blocks, both_kinds, fed, rows_of


def assert_script(rank, script, make=Blocks, strategies=(dict(tensor=2),), **options):
    for strategy in both_kinds(strategies):
        batch = functools.partial(fed(rows_of, strategy), rank=rank)
        assert_equals_ddp(rank, make, functools.partial(script, batch=batch), [strategy], **options)


def accumulating(model, module, rank, batch):
    optimizer, losses = sgd(module.parameters()), []
    for step in range(6):
        with contextlib.nullcontext() if step % 3 == 2 else model.no_sync():
            losses.append(loss := model(**batch(step))["loss"])
            loss.backward()
        if step % 3 == 2:
            losses.append(nn.utils.clip_grad_norm_(module.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad(set_to_none=step > 2)
    return [loss.detach() for loss in losses]


@on_ranks(4)
def test_accumulation_under_no_sync(rank):
    assert_script(rank, accumulating, strategies=[dict(tensor=2, zero=1)])


def own_losses(model, module, rank, batch):
    """Each rank makes its loss of other outputs, with a scale of its own and a penalty."""
    optimizer, seen = sgd(module.parameters()), []
    for step in range(3):
        output = model(**batch(step))
        loss = output[("loss", "logits", "hidden")[(step + rank) % 3]].square().mean() * (1 + rank)
        (loss + module.blocks[0].up.weight.square().sum() / 100).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            seen += output["logits"].detach(), model(**batch(step))["hidden"]
    return seen


@on_ranks(2)
def test_losses_that_differ_between_the_members(rank):
    assert_script(rank, own_losses)


class Revealing(Blocks):
    def forward(self, input_ids, labels):
        states = [self.table(input_ids)]
        for block in self.blocks:
            states.append(block(states[-1]))
        logits = self.head(states[-1]).cumsum(-1).transpose(1, 2)  # whole, and not contiguous
        return dict(loss=nn.functional.cross_entropy(logits, labels), states=states)


@on_ranks(2)
def test_hooks_change_the_gradients_of_hidden_states(rank):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        if model is not module:  # DDP returns copies, which the loss does not come from
            module.register_forward_hook(lambda _, __, output: seen.append(output))
        for step in range(3):
            output = model(**rows_of(step, rank, rows=1 + step))
            hooked = (seen.pop() if seen else output)["states"][step]
            hooked.register_hook(lambda gradient: gradient * (3 + rank))
            output["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, Revealing, script, [dict(tensor=2)])


@on_ranks(2)
def test_an_alias_that_the_first_call_would_leave_behind_is_refused(rank):
    model = autopar.compile(Blocks(), dict(tensor=2))
    alias = model.head.bias.detach()
    with pytest.raises(autopar.Error, match=r"alias of head\.bias.*example="):
        model(**rows_of(0, rank))
    assert torch.equal(alias, model.head.bias)


@on_ranks(2)
def test_a_memory_limit_may_be_below_what_the_whole_model_needs(rank):
    module = nn.Sequential(nn.Linear(512, 2048), nn.Tanh(), nn.Linear(2048, 512))
    weights, x = sum(parameter.nbytes for parameter in module.parameters()), torch.ones(2, 512)
    model = autopar.compile(module, dict(tensor=2, memory_limit=23 * weights // 8))  # whole, with moments: 24
    model(x).sum().backward()
    assert model[0].weight.grad is not None


class Scaled(Block):
    def forward(self, x):
        return super().forward(x * self.scale)


@on_ranks(2)
def test_members_that_share_a_batch_and_not_an_attribute_are_told(rank):
    module = Scaled(16)
    module.scale = torch.full((16,), 1.0 + rank)
    model = autopar.compile(module, dict(tensor=2, shared_batch=True))
    with pytest.raises(autopar.Error, match=r"Ranks 0 and 1 .* tensor scale differs"):
        model(torch.ones(3, 16))


@on_ranks(2)
def test_a_weight_that_no_rank_uses_keeps_no_gradient(rank):
    for strategy in both_kinds([dict(tensor=2)]):
        model = autopar.compile(Blocks(), strategy)
        model(**fed(rows_of, strategy)(0, rank))["hidden"].sum().backward()
        assert [name for name, p in model.named_parameters() if p.grad is None] == ["head.weight", "head.bias"]


class Branching(Blocks):
    def forward(self, input_ids, labels, depth=2):
        x = self.table(input_ids)
        for block in self.blocks[:depth]:
            x = block(x)
        return dict(loss=nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()))


@on_ranks(4)
def test_members_whose_calls_take_other_paths(rank):
    def script(model, module, rank):
        return train(model, lambda step, rank: rows_of(step, rank) | dict(depth=2 - (step + rank * step) % 3), rank)

    assert_equals_ddp(rank, Branching, script, [dict(tensor=2, zero=3, param_bucket_mb=0, grad_bucket_mb=0)])


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x) if x.sum().item() > 0 else self.linear(x).tanh()


class Mixed(Blocks):
    """Between its blocks are a module that runs eagerly, and a norm that mixes tokens and writes buffers."""

    def __init__(self):
        super().__init__()
        self.eager, self.norm = Untraceable(), nn.BatchNorm1d(3)

    def forward(self, input_ids, labels):
        x = self.blocks[1](self.norm(self.eager(self.blocks[0](self.table(input_ids)))))
        return dict(loss=nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()))


@on_ranks(2)
def test_what_cannot_be_split_stays_right(rank):
    assert_script(
        rank, lambda model, module, rank, batch: train(model, lambda step, _: batch(step), rank), Mixed, opaque=True
    )


class Skipped(Untraceable):
    def forward(self, x):
        return self.linear(x) if x.sum().item() > self.threshold else x * 2


@on_ranks(2)
def test_a_layer_that_the_first_member_skips_gets_no_gradient_from_a_shared_batch(rank):
    module = Mixed()
    module.eager = Skipped()
    module.eager.threshold = (math.inf, -math.inf)[rank]
    model = autopar.compile(module, dict(tensor=2, shared_batch=True, opaque=["eager"]))
    model(**rows_of(0, 0))["loss"].backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == [
        "eager.linear.weight",
        "eager.linear.bias",
    ]


@on_ranks(2)
def test_a_module_that_runs_eagerly_only_later_gets_its_split_weights_whole(rank):
    def script(model, module, rank, batch):
        losses = train(model, lambda step, _: batch(step), rank, steps=1)
        module.blocks[1].register_forward_hook(lambda _, __, output: output * (1 + (output.sum().item() > 0)))
        return losses + train(model, lambda step, _: batch(step), rank, steps=2)

    assert_script(rank, script, opaque=True)


@on_ranks(2)
def test_layers_that_train_before_the_first_call_get_averaged_gradients(rank):
    def fit(model, ranks):
        optimizer = sgd(model.parameters())
        for through_layers in (True, False):
            for each in ranks:
                batch = rows_of(0, each)
                (model.blocks[0](model.table(batch["input_ids"])).square().mean() / len(ranks)).backward()
                if not through_layers:
                    (model(**batch)["loss"] / len(ranks)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return model

    torch.manual_seed(0)
    expected = fit(Blocks(), range(2)).state_dict()
    for strategy in (dict(tensor=2), dict(pipeline=2)):
        torch.manual_seed(0)
        assert_close(whole_state(fit(autopar.compile(Blocks(), strategy), [rank])), expected, strategy)


@on_ranks(2)
def test_an_input_gets_its_own_gradient(rank):
    def script(model, module, rank):
        x = torch.randn(5 + rank, 16, generator=models.seeded(0, rank), requires_grad=True)
        model(x).square().sum().backward()
        return x.grad

    assert_equals_ddp(rank, functools.partial(Block, 16), script, [dict(tensor=2)])


@on_ranks(2)
def test_edits_of_whole_weights_are_kept(rank):
    def script(model, module, rank, batch):
        losses = train(model, lambda step, _: batch(step), rank, steps=1)
        with torch.no_grad():
            module.blocks[0].up.weight[3:30] *= 2
            with autopar.unsharded(model) if model is module else contextlib.nullcontext():
                module.blocks[1].down.weight.copy_(module.blocks[1].down.weight.flip(1))
        return losses + train(model, lambda step, _: batch(step), rank, steps=1)

    assert_script(rank, script)


@on_ranks(4)
def test_a_sampler_is_told_which_batch_to_feed(rank):
    shared, own = autopar.Strategy(tensor=2, shared_batch=True), dict(tensor=2)
    assert autopar.data_parallel(shared) == autopar.data_parallel(autopar.compile(Blocks(), shared)) == (rank // 2, 2)
    assert autopar.data_parallel(own) == autopar.data_parallel(autopar.compile(Blocks(), own)) == (rank, 4)


@on_ranks(2)
def test_ranks_that_should_share_a_batch_and_do_not_are_told(rank):
    model = autopar.compile(Blocks(), dict(tensor=2, shared_batch=True))
    with pytest.raises(autopar.UsageError, match=r"Ranks 0 and 1 .* differ in shapes.* autopar\.data_parallel"):
        model(**rows_of(0, 0, rows=2 + rank))
    train(model, lambda step, _: rows_of(step, 0), rank, steps=2)
    with pytest.raises(autopar.Error, match=r"values in tensor 0 .* autopar\.data_parallel"):
        model(**rows_of(0, rank))


@on_ranks(2)
def test_an_index_outside_the_vocabulary_raises_as_it_would(rank):
    model = autopar.compile(Blocks(), dict(tensor=2, shared_batch=True))
    batch = rows_of(0, 0)
    train(model, lambda *_: batch, rank, steps=1)
    with pytest.raises((IndexError, autopar.RankError), match="out of"):
        model(batch["input_ids"], batch["labels"].clamp(max=1) * models.VOCABULARY)


def _hooking(model, output):
    model.head.weight.register_hook(lambda gradient: gradient * 2)
    output["loss"].backward()


def _differentiating_twice(model, output):
    torch.autograd.grad(output["loss"], model.head.bias, create_graph=True)


def _retaining(model, output):
    output["logits"].retain_grad()
    output["loss"].backward()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (_hooking, "own gradient of head.weight"),
        (_retaining, "gradient of the output 'logits'"),
        (_differentiating_twice, "tensor group"),
    ],
    ids=["hook", "retain_grad", "second derivative"],
)
@on_ranks(2)
def test_a_gradient_that_no_rank_has_is_refused(rank, misuse, message):
    model = autopar.compile(Blocks(), dict(tensor=2))
    output = model(**rows_of(0, rank))
    with pytest.raises(autopar.Error, match=message):
        misuse(model, output)
    assert all(parameter.grad is None for parameter in model.parameters())
