"""What training scripts do around a pipeline gives DDP's result, or an error that names the way out."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import autopar
from autopar import schedules
from tests import oracle, ranks

from . import zoo

WHOLE = dict(pipeline=2, microbatches=2, schedule="1F1B")


def _busy_script(model, module, rank):
    """Evaluates first; then accumulates unequal shapes under no_sync, scales the loss and clips."""
    optimizer, seen = oracle.sgd(module.parameters()), []
    for step in range(2):
        with torch.no_grad():
            seen.append(dict(model(**zoo.tokens(9, rank, rows=2))))
        with model.no_sync():
            (model(**zoo.tokens(step, rank, rows=4 + rank % 2))["loss"] / 3).backward()
        output = model(**zoo.tokens(step + 5, rank, rows=4, length=6 + 2 * (rank == 1)))
        (output["loss"] * 0.5).backward()
        seen += [output["hits"], output["logits"].detach(), nn.utils.clip_grad_norm_(module.parameters(), 0.1).item()]
        optimizer.step()
        optimizer.zero_grad()
    return seen


def _busy(rank, world_size, strategy):
    oracle.assert_equals_ddp(rank, functools.partial(zoo.Tokens, 2), _busy_script, [strategy])


@pytest.mark.parametrize(("world_size", "more"), [(2, dict(microbatches=6)), (4, dict(microbatches=2, zero=1))])
def test_evaluation_accumulation_clipping_and_changing_shapes(world_size, more):
    ranks.run(world_size, _busy, dict(pipeline=2, outputs=["logits"], **more))


class _Branching(zoo.Layer):
    def forward(self, hidden):
        return super().forward(hidden) if hidden.sum() > 0 else hidden * self.linear.bias


class _Counting(zoo.Layer):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden) / self.calls


class _Optional(zoo.Stack):
    def __init__(self):
        super().__init__()
        self.extra, self.idle = zoo.Layer(), zoo.Layer()
        self.layers[0].requires_grad_(False)

    def forward(self, x, y, extra=False):
        return super().forward(self.extra(x) if extra else x, y)


def _plain_loop(model, module, rank):
    return oracle.train(model, zoo.pairs, rank)


def _optional_loop(model, module, rank):
    return oracle.train(model, lambda step, _: zoo.pairs(step, rank) | dict(extra=(step, rank) == (1, 1)), rank)


def _unusual_models(rank, world_size, path):
    normed = functools.partial(zoo.Stack, middle=functools.partial(nn.BatchNorm1d, 8))
    oracle.assert_equals_ddp(rank, normed, _plain_loop, [WHOLE | dict(cuts=["layers.2"])])
    branching = functools.partial(zoo.Stack, middle=_Branching)
    oracle.assert_equals_ddp(rank, branching, _plain_loop, [WHOLE | dict(schedule="ZBVZeroBubble")], opaque=True)
    model = oracle.assert_equals_ddp(rank, _Optional, _optional_loop, [WHOLE])
    model(**zoo.pairs(0, rank)).backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == [
        f"{layer}.linear.{kind}" for layer in ("extra", "idle") for kind in ("weight", "bias")
    ]
    for name in ("compute.csv", "lowered.csv"):
        oracle.assert_equals_ddp(rank, zoo.Stack, _plain_loop, [dict(pipeline=2, schedule=path / name)])


@pytest.mark.slow
def test_buffers_opaque_layers_unused_and_frozen_weights_and_schedule_files(tmp_path):
    schedule = schedules.generate("DualPipeV", 2, 4)
    schedules.write(schedule, tmp_path / "compute.csv")
    schedules.write(schedules.lower(schedule, resident=1), tmp_path / "lowered.csv")
    ranks.run(2, _unusual_models, tmp_path)


def _autocast_loop(model, module, rank):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        loss = model(**zoo.pairs(0, rank))
    loss.backward()
    oracle.sgd(module.parameters()).step()
    return loss.detach()


def _precision_and_loss_function(rank, world_size):
    oracle.assert_equals_ddp(rank, zoo.Stack, _autocast_loop, [WHOLE])
    results = []
    for strategy in (dict(zero=0), WHOLE):
        torch.manual_seed(0)
        model = autopar.compile(
            zoo.Stack(lambda model, hidden, y: hidden),
            strategy | dict(compute_dtype="bf16"),
            example=zoo.pairs(0, rank),
            loss_fn=lambda output, batch: (output - batch["y"]).square().mean(),
        )
        results.append((oracle.train(model, zoo.pairs, rank, steps=1), oracle.whole_state(model)))
    oracle.assert_close(*results)
    held = sum(parameter.local.numel() for parameter in model.parameters())
    assert held == sum(parameter.numel() for parameter in model.parameters()) // 2


def test_bfloat16_and_loss_fn_and_each_rank_holds_only_its_stage():
    ranks.run(2, _precision_and_loss_function)


@contextlib.contextmanager
def _refused(words):
    with pytest.raises(autopar.Error, match=words):
        yield


def _refusals(rank, world_size, path):
    model, batch = autopar.compile(zoo.Tokens(2), WHOLE), zoo.tokens(0, rank)
    output = model(**batch)
    for use in (output["logits"].sum, output["logits"].retain_grad, lambda: output["logits"].register_hook(print)):
        with _refused(r"outputs=\['logits'\].*loss_fn"):
            use()
    with _refused("scales its loss.*loss_fn"):
        (output["loss"] * (1 + rank)).backward()
    with _refused("bfloat16"), torch.autocast("cpu", torch.float16):
        model(**batch)
    model(**batch)["loss"].backward()  # a refusal leaves the model usable

    model = autopar.compile(zoo.Tokens(2), WHOLE | dict(outputs=["logits"]))
    with _refused("uses the output 'logits'.*loss_fn"):
        output = model(**batch)
        (output["loss"] + (output["logits"].sum() if rank else 0)).backward()

    batch = zoo.pairs(0, rank)
    with _refused("no scalar loss.*loss_fn"):
        autopar.compile(zoo.Stack(lambda model, hidden, y: hidden), WHOLE)(**batch)
    with _refused("needs a graph to cut"):
        autopar.compile(zoo.Stack(lambda model, h, y: h.sum() if h.sum() > 0 else h.mean()), WHOLE)(**batch)
    with _refused("an attribute of the model differs"):
        autopar.compile(zoo.Stack(middle=lambda: nn.LeakyReLU(0.1 * (1 + rank))), WHOLE)(**batch)
    with _refused("changes layers.2.calls"):
        autopar.compile(zoo.Stack(middle=_Counting), WHOLE)(**batch)
    (path / str(rank)).mkdir()
    with contextlib.chdir(path / str(rank)), _refused("their schedule files"):
        schedules.write(schedules.generate(["1F1B", "GPipe"][rank], 2, 2), "mine.csv")
        autopar.compile(zoo.Stack(), dict(pipeline=2, schedule="mine.csv"))(**batch)


def test_what_cannot_equal_ddp_raises_on_every_rank(tmp_path):
    ranks.run(2, _refusals, tmp_path)
