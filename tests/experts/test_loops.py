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

from .mixtures import INNER, WIDTH, Experts, Looping, Lopsided, Mixture

grouped = torch._grouped_mm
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


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_read_a_weight_on_either_side_of_the_experts(rank):
    def batches(step, rank):
        return models.tokens(step, rank) | dict(early=bool(rank))

    strategies = [EXPERT | SMALL | more for more in (dict(zero=3, prefetch=0), dict(zero=3), dict(zero=2))]
    assert_equals_plain(rank, 2, Branching, batches, strategies)


class Custom(Experts):
    """Its `products` are given the module, the rows and the offsets."""

    def __init__(self, products):
        super().__init__()
        self.products = products

    def multiply(self, rows, ends):
        return self.products(self, rows, ends)


def between(function):
    return Custom(lambda self, rows, ends: grouped(function(grouped(rows, self.up, ends)), self.down, ends))


def on_weight(function):
    return Custom(lambda self, rows, ends: grouped(grouped(rows, function(self.up), ends).tanh(), self.down, ends))


class Skipping(Mixture):
    def forward(self, input_ids, labels, layers):
        x = self.table(input_ids)
        for layer in layers.split():
            x = self.blocks[int(layer)](x)
        return self.head(x).mean()


@on_ranks(2)
def test_ranks_that_run_other_experts_are_told(rank):
    layers = [
        between(lambda rows: rows * (1.5 + rank)),
        between(lambda rows: rows + torch.full((INNER,), 1.0 + rank)),
        between(lambda rows: nn.functional.layer_norm(rows, (INNER,), eps=0.1 + rank)),
        on_weight(lambda weight: weight * (2 + rank)),
    ]
    for layer in layers:
        with pytest.raises(autopar.UsageError, match="Ranks 0 and 1 compute each other's tokens"):
            autopar.compile(Mixture(layer), EXPERT)(**models.tokens(0, rank))
    model = autopar.compile(Skipping(), EXPERT, example=models.tokens(0, 0) | dict(layers="0 1"))
    for others in (("0 1", "1 0"), ("0", "1"), ("0 1", "0")):
        with pytest.raises(autopar.UsageError, match="Ranks 0 and 1 compute each other's tokens"):
            model(**models.tokens(0, rank), layers=others[rank])


class Clamping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


class Counting(Experts):
    """Divides by its own rank's counts, and has a constant for each token."""

    def mix(self, x, weights, picked):
        experts, order = picked.flatten().sort()
        counts = torch.bincount(experts.int(), minlength=4)
        rows = self.multiply(x[order // 2], counts.cumsum(0, dtype=torch.int32)) / counts[experts, None]
        return torch.zeros_like(x).index_add(0, order // 2, rows * weights.flatten()[order, None])


class Numbering(Experts):
    def mix(self, x, weights, picked):
        order = picked.flatten().argsort()
        rows = self.multiply(x[order // 2], self.ends(picked))[order.argsort()].view(-1, 2, WIDTH)
        return (rows * weights[..., None] * torch.arange(x.shape[0]).view(-1, 1, 1) / 9).sum(1)


def padded(self, rows, ends):
    inner = grouped(nn.functional.pad(rows, (0, 0, 0, 4)), self.up, ends)[: rows.shape[0]]
    return grouped(self.down.mT, inner.tanh().T, ends).T


@pytest.mark.slow
@on_ranks(2)
def test_what_is_each_ranks_own_stays_with_its_tokens(rank):
    def make():
        normalised = on_weight(lambda weight: nn.functional.normalize(weight, dim=1))
        return Mixture(on_weight(Clamping.apply), Counting(), Numbering(), Custom(padded), normalised)

    def script(model, module, rank):
        return train(model, models.tokens, rank)

    routes = autopar.explain(assert_equals_ddp(rank, make, script, [EXPERT])).routes
    assert "own gradient" in routes.pop("blocks.0.experts") and all("sends" in text for text in routes.values())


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


@on_ranks(2)
def test_random_ops_among_the_experts_draw_what_ddp_would(rank):
    def make():
        return Mixture(
            between(lambda rows: torch.native_dropout(rows, 0.5, True)[0] + torch.randn_like(rows)), Experts()
        )

    def script(model, module, rank):
        torch.manual_seed(0)
        return train(model, models.tokens, rank)

    assert_equals_ddp(rank, make, script, [EXPERT | dict(recompute="full")])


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
