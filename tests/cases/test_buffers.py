"""Buffers follow rank 0's exactly when DDP's do."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.cases.scripts import Net, loop
from tests.models import features
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks

STAGES = [dict(zero=0), dict(zero=2), dict(zero=3)]
PIPELINE = dict(pipeline=2, microbatches=2)


class Shifted(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(8))

    def forward(self, x):
        return super().forward(x + self.shift)


class Running(Shifted):
    """Its buffer changes in evaluation too."""

    def forward(self, x):
        centred = x - self.shift.clone()
        self.shift.lerp_(x.mean(0), 0.5)
        return Net.forward(self, centred)


def _batch(step, rank):
    return features(step, rank, rows=3 + step % 3)


@pytest.mark.slow
@on_ranks(2)
def test_edits_through_data_on_either_rank(rank):
    def edit(module, step):
        if rank == step % 2:
            module.shift.data[step] = 1

    assert_equals_ddp(rank, Shifted, loop(_batch, steps=4, before=edit), [*STAGES, PIPELINE])


@on_ranks(2)
def test_training_in_evaluation_mode(rank):
    def edit(module, step):
        module.eval()
        if rank == 0 and step:
            module.shift.data.fill_(step)

    assert_equals_ddp(rank, Shifted, loop(_batch, before=edit), STAGES)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [*STAGES, PIPELINE], ids=str)
@on_ranks(2)
def test_every_order_of_calls(rank, strategy):
    """T trains, N does so under no_sync, E evaluates, F is a forward whose backward comes with the next, R resets."""

    def script(model, module, rank):
        optimizer, seen, waiting = sgd(module.parameters()), [], 0
        for step, kind in enumerate("ETFTNNTEETFETNETRET"):
            if kind == "R":
                module.shift.data.fill_(0.5)
                continue
            with {"N": model.no_sync, "E": torch.no_grad}.get(kind, contextlib.nullcontext)():
                loss = model(**_batch(step, rank))
            seen += [loss.detach(), module.shift.clone()]
            if kind == "F":
                waiting = loss
            elif kind != "E":
                (loss + waiting).backward()
                waiting = 0
            if kind == "T":
                optimizer.step()
                optimizer.zero_grad()
        return seen

    assert_equals_ddp(rank, Running, script, [strategy])


@on_ranks(2)
def test_ranks_accumulate_unequal_numbers_of_batches(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(3):
            for part in range(2 * rank):
                with model.no_sync():
                    model(**_batch(part, rank)).backward()
            model(**_batch(step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, Running, script, [dict(zero=0), dict(zero=1)])


@on_ranks(2)
def test_one_rank_evaluates_alone(rank):
    class Normalised(Net):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(8)

        def forward(self, x):
            return super().forward(self.norm(x))

    def evaluate(module, step):
        module.eval()
        with torch.set_grad_enabled(step == 2):
            found = None if rank else module(**_batch(7, 0)).detach()
        module.train()
        dist.barrier()
        return found

    assert_equals_ddp(rank, Normalised, loop(_batch, steps=4, after_backward=evaluate), STAGES[:2])


@on_ranks(2)
def test_an_edit_that_an_evaluation_could_not_wait_for_is_reported(rank):
    model = autopar.compile(Shifted(), dict(zero=1))
    model.shift.data.fill_(rank == 0)
    with torch.no_grad():
        model(**_batch(0, rank))
    with pytest.raises(autopar.Error, match="other buffers than rank 0's"):
        model(**_batch(0, rank))
