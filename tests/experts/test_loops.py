"""What a script does around a model whose experts are shared out gives DDP's result, or a clear error on every rank."""

import functools
import re
import textwrap
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar import comm
from tests import models
from tests.oracle import assert_close, assert_equals_ddp, assert_equals_plain, sgd, train, whole_state
from tests.ranks import on_ranks
from tests.tensor.test_loops import accumulating

from .mixtures import SLOW_LINK, WIDTH, Experts, Looping, Lopsided, Mixture

EXPERT = dict(expert=2)
SMALL = dict(grad_bucket_mb=0.001, param_bucket_mb=0.001)


def one_layer():
    return Mixture(Experts())


@pytest.mark.slow
@on_ranks(4)
def test_accumulation_and_clipping_count_each_expert_once(rank):
    script = functools.partial(accumulating, batch=functools.partial(models.tokens, rank=rank))
    assert_equals_ddp(rank, one_layer, script, [dict(expert=4), dict(expert=2, zero=0), dict(expert=2, zero=2)])


def train_with_other_losses(model, ranks):
    """First one rank's loss leaves the experts out, and then every rank's, so that they must not decay."""
    optimizer, losses = sgd(model.parameters()), {rank: [] for rank in ranks}
    for step in range(3):
        for rank in ranks:
            output = model(**models.tokens(step, rank))
            loss = output["first"].square().mean() if step + rank > 1 else output["loss"] * (1 + rank)
            (loss / len(ranks)).backward()
        assert (model.blocks[0].experts.up.grad is None) == (step == 2)
        optimizer.step()
        optimizer.zero_grad()
        for rank in ranks:
            with torch.no_grad():
                losses[rank].append(model(**models.tokens(step, rank, rows=1, length=1 + rank))["loss"])
    return losses


@pytest.mark.slow
@on_ranks(2)
def test_a_rank_whose_loss_does_not_reach_the_experts(rank):
    torch.manual_seed(0)
    plain = Mixture()
    expected = train_with_other_losses(plain, [0, 1])
    for strategy in (EXPERT, EXPERT | dict(recompute="full", zero=3)):
        torch.manual_seed(0)
        model = autopar.compile(Mixture(), strategy)
        assert_close(train_with_other_losses(model, [rank])[rank], expected[rank], strategy)
        assert_close(whole_state(model), plain.state_dict(), strategy)


class Branching(Mixture):
    """Odd ranks use a layer before the experts that even ranks use after them."""

    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, labels, early):
        x = self.table(input_ids)
        x = self.blocks[1](self.blocks[0](self.extra(x))) if early else self.extra(self.blocks[1](self.blocks[0](x)))
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


@on_ranks(2)
def test_ranks_that_read_a_weight_on_either_side_of_the_experts(rank):
    def batches(step, rank):
        return models.tokens(step, rank) | dict(early=bool(rank))

    strategies = [EXPERT | SMALL | more for more in (dict(zero=3, prefetch=0), dict(zero=3), dict(zero=2))]
    assert_equals_plain(rank, 2, Branching, batches, strategies)


class Scaled(Experts):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def multiply(self, rows, ends):
        return super().multiply(rows * self.scale, ends)


class Skipping(Mixture):
    def forward(self, input_ids, labels, layers):
        return self.head(nn.Sequential(*self.blocks[:layers])(self.table(input_ids))).mean()


@on_ranks(2)
def test_ranks_that_run_other_experts_are_told(rank):
    cases = [(Mixture(Scaled(1.5 + rank)), {}), (Skipping(), dict(layers=2 - rank))]
    for model, more in cases:
        with pytest.raises(autopar.UsageError, match="Ranks 0 and 1 compute each other's tokens"):
            autopar.compile(model, EXPERT)(**models.tokens(0, rank), **more)


class Checkpointed(Experts):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Adapted(Experts):
    """Its experts are frozen, and each has an adapter."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(4, *shape) / 4) for shape in ((WIDTH, 2), (2, 24)))
        self.up.requires_grad_(False)

    def multiply(self, rows, ends):
        return torch._grouped_mm(
            torch._grouped_mm(rows, self.up + self.left @ self.right, ends).tanh(), self.down, ends
        )


class Penalised(Experts):
    def forward(self, x):
        return super().forward(x) * (1 + self.up.square().mean())


@pytest.mark.slow
@on_ranks(2)
def test_checkpoints_adapters_shared_weights_and_experts_that_must_stay_whole(rank):
    def make():
        layers = Checkpointed(), Adapted(), Experts(), Experts(), Penalised()
        layers[3].up = layers[2].up
        return Mixture(*layers)

    report = autopar.explain(assert_equals_plain(rank, 2, make, models.tokens, [EXPERT]))
    assert {name.partition(".experts.")[2] for name in report.layouts} == {"up", "down", "left", "right"}
    assert [text.startswith("sends") for _, text in sorted(report.routes.items())] == [True] * 4 + [False]


class Dropping(Experts):
    def multiply(self, rows, ends):
        return nn.functional.dropout(super().multiply(rows, ends), 0.5)


@on_ranks(2)
def test_dropout_at_the_experts_is_replayed(rank):
    losses = []
    for recompute in ("none", "full"):
        torch.manual_seed(0)
        model = autopar.compile(
            Mixture(Dropping(), Dropping()), dict(expert=2, recompute=recompute), hardware=SLOW_LINK
        )
        losses.append(train(model, models.tokens, rank))
    assert losses[0] == losses[1]


@on_ranks(2)
def test_the_log_shows_each_ranks_load(rank):
    model = autopar.compile(Mixture(Lopsided(), Experts()), EXPERT)
    comm.configure(enabled=True)
    train(model, models.tokens, rank, steps=2)
    summary = comm.log_summary(reset=True)
    first, second = zip(*summary.expert_loads)
    assert first == (2 * 2 * 16 * 2, 0) and sum(second) == sum(first) and min(second) > 0
    assert f"experts of rank 1: {second[1]} tokens" in str(summary)


@on_ranks(2)
def test_a_loop_over_experts_is_shown_the_form_that_works(rank):
    warnings.simplefilter("ignore", autopar.OpaqueWarning)
    with pytest.raises(autopar.StrategyError, match="experts runs eagerly") as caught:
        autopar.compile(Mixture(Looping()), EXPERT)(**models.tokens(0, rank))
    code = textwrap.dedent("\n".join(re.findall(r"^    .*", str(caught.value), re.MULTILINE)))
    namespace = dict(torch=torch, k=2, act=torch.tanh)
    exec(f"def mix(self, router, x):\n{textwrap.indent(code, '    ')}\n    return y", namespace)

    class Advised(Experts):
        def forward(self, x):
            return namespace["mix"](self, self.router, x.flatten(0, 1)).view_as(x)

    model = assert_equals_plain(rank, 2, lambda: Mixture(Advised()), models.tokens, [EXPERT])
    assert list(autopar.explain(model).routes.values()) == ["sends a token once to a rank"]


@on_ranks(2)
def test_what_needs_a_ranks_own_gradients_is_refused(rank):
    model = autopar.compile(one_layer(), EXPERT)
    with pytest.raises(autopar.UsageError, match="ranks of an expert group"), model.join():
        pass
    loss = model(**models.tokens(0, rank))["loss"]
    with pytest.raises(autopar.UsageError, match=r"own gradient of blocks\.0\.experts\.up"):
        torch.autograd.grad(loss, model.blocks[0].experts.up)
