"""Changing shapes and Python control flow give DDP's results, at every stage and partition."""

import random

import pytest
import torch
from torch import nn

import autopar
from tests.cases.scripts import Net, TiedLM, loop
from tests.cases.test_models import TwoHeads
from tests.models import features, llama, padded_tokens, tokens
from tests.oracle import STRATEGIES, adamw, assert_equals_ddp, assert_equals_plain, engine_of
from tests.ranks import on_ranks

SCALE = 1.0


def random_shape(step, rank):
    generator = random.Random(1000 * step + rank)
    return generator.randint(1, 6), generator.randint(3, 24)


@pytest.mark.slow
@on_ranks(2)
def test_only_rank_1_gets_a_longer_sequence_once(rank):
    assert_equals_ddp(rank, TiedLM, loop(lambda step, rank: tokens(step, rank, length=12 if step == rank == 1 else 8)))


@pytest.mark.slow
@on_ranks(2)
def test_rows_and_length_change_every_batch(rank):
    assert_equals_ddp(rank, TiedLM, loop(lambda step, rank: tokens(step, rank, 2 + step + rank, 9 - step - 2 * rank)))


@pytest.mark.slow
@on_ranks(2)
def test_200_random_shapes_need_three_captures(rank):
    def batches(step, rank):
        return padded_tokens(step, rank, *random_shape(step, rank))

    def slow(parameters):
        return torch.optim.SGD(parameters, lr=1e-3)

    model = assert_equals_plain(rank, 2, lambda: llama(num_hidden_layers=1), batches, [dict(zero=3)], slow, steps=200)
    assert len(engine_of(model).captures.reasons) <= 3, engine_of(model).captures.reasons
    assert engine_of(model).agreement.negotiations == 1


@pytest.mark.slow
@pytest.mark.parametrize("caller", [0, 1])
@on_ranks(2)
def test_only_one_rank_calls_an_optional_layer(rank, caller):
    assert_equals_ddp(rank, TwoHeads, loop(lambda step, rank: features(step, rank) | dict(use_rare=rank == caller)))


class Reordered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, order):
        for index in order:
            x = self.layers[index](x).tanh()
        return x.square().mean()


@pytest.mark.slow
@on_ranks(3)
def test_ranks_call_layers_in_different_orders(rank):
    orders = [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 2)]
    script = loop(lambda step, rank: features(step, rank) | dict(order=orders[(step // 2 + 1) * rank % 3]))
    assert_equals_ddp(rank, Reordered, script, [s | dict(grad_bucket_mb=0) for s in STRATEGIES])


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, flag):
        return self.left(x) if flag.sum() > 0 else self.right(x)


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.branch = Branch()

    def forward(self, x, flag):
        return self.hidden(self.branch(self.hidden(x), flag)).square().mean()


class BranchingRoot(Branching):
    def forward(self, x, flag):
        return self.hidden(self.branch.left(x) if flag.item() > 0 else self.branch.right(x)).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("make, opaque", [(Branching, ["branch"]), (BranchingRoot, [""])])
@on_ranks(2)
def test_forward_branches_on_data_and_ranks_disagree(rank, make, opaque):
    def batches(step, rank):
        return features(step, rank, rows=4 + step * varying) | dict(flag=torch.tensor(1.0 if step == 1 else rank - 0.5))

    script = loop(batches, adamw, after_backward=lambda module, step: module.branch.right.weight.grad is None)
    for varying, strategies in ((False, STRATEGIES), (True, STRATEGIES[-1:])):  # noqa: B007
        model = assert_equals_ddp(rank, make, script, strategies, opaque=True)
    assert [list(found.opaque) for found in engine_of(model).captures][-1] == opaque


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class DroppingLayers(Reordered):
    def forward(self, x):
        for layer in self.layers:
            if torch.rand([]) > 0.4 and random.random() > 0.1:
                x = layer(x).tanh()
        return (x * self.layers[0].bias).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("make", [Counting, DroppingLayers])
@on_ranks(2)
def test_python_counters_and_layer_drop(rank, make):
    def seed(module, step):
        torch.manual_seed(10 * step + rank)
        random.seed(10 * step + rank)

    assert_equals_ddp(rank, make, loop(before=seed), opaque=True)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.dropout, self.options = nn.Dropout(0.0), {"shift": [0.0]}

    def forward(self, x):
        return self.hidden(self.dropout(x) * SCALE + self.options["shift"][0]).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_the_script_changes_attributes_and_globals(rank):
    def change(module, step):
        global SCALE
        torch.manual_seed(10 * step + rank)
        module.dropout.p, module.options["shift"][0], SCALE = 0.5 * (step > 0), 1.0 * (step > 1), 1.0 + (step > 2)

    assert_equals_ddp(rank, Scaled, loop(before=change, steps=4))


@pytest.mark.slow
@on_ranks(2)
def test_hooks_added_and_removed_midway(rank):
    def script(model, module, rank):
        optimizer, seen, handles = adamw(module.parameters()), [], []
        for step in range(4):
            if step == 1:
                handles.append(module.layers[0].register_forward_hook(lambda _, inputs, output: output * 2))
                handles.append(module.layers[1].register_forward_hook(lambda _, inputs, output: seen.append(output)))
            while step == 3 and handles:
                handles.pop().remove()
            loss = model(**features(step, rank))
            (loss + seen[-1].square().mean() if handles else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [tensor.detach() for tensor in seen]

    assert_equals_ddp(rank, Net, script, opaque=True)


@pytest.mark.slow
@on_ranks(2)
def test_parameters_unfrozen_midway(rank):
    def freeze(module, step):
        module.layers[0].requires_grad_(step >= 2)
        module.layers[2].bias.requires_grad_(step != 1)

    assert_equals_ddp(rank, Net, loop(before=freeze, steps=4))


@on_ranks(2)
def test_ranks_that_freeze_different_parameters_are_told(rank):
    for zero in (0, 3):
        model = autopar.compile(Net(), dict(zero=zero))
        model.layers[1].requires_grad_(rank == 0)
        with pytest.raises(autopar.RankError, match="requires_grad"):
            model(**features(0, rank)).backward()
