"""Mixed precision: stock autocast and loss scaling, and `compute_dtype`."""

import copy

import pytest
import torch

import autopar
from autopar import ir
from tests.cases.scripts import Net
from tests.cases.test_models import Normalised
from tests.models import features
from tests.oracle import STRATEGIES, assert_close, assert_equals_ddp, engine_of, sgd, train, whole_state
from tests.ranks import on_ranks


@pytest.mark.slow
@on_ranks(2)
def test_all_ranks_skip_a_step_that_overflows_on_one(rank):
    class Spiked(Net):
        def forward(self, x, spike):
            return super().forward(x).float() + spike * self.layers[2].bias[-1]

    def script(model, module, rank):
        optimizer, scaler, scales = sgd(module.parameters()), torch.amp.GradScaler("cpu", init_scale=64.0), []
        for step in range(3):
            with torch.autocast("cpu", torch.float16):
                loss = model(**features(step, rank), spike=torch.tensor(1e38 if step == 1 and rank == 0 else 0.0))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [64, 32, 32]

    assert_equals_ddp(rank, Spiked, script)


@pytest.mark.slow
@on_ranks(2)
def test_bf16_autocast_reduces_in_fp32(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(3):
            with torch.autocast("cpu", torch.bfloat16, enabled=step != 1):
                loss = model(**features(step, rank))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    model = assert_equals_ddp(rank, Net, script)
    backward = engine_of(model).latest.programs[0].backward
    assert {ir.collective_of(node).dtype for node in ir.reductions(backward)} == {torch.float32}


def _master_weights(world_size, reduce_dtype):
    """One process that computes on bf16 copies, and updates fp32 masters."""
    torch.manual_seed(0)
    master = Net()
    optimizer = sgd(master.parameters())
    for step in range(3):
        for rank in range(world_size):
            low = copy.deepcopy(master).bfloat16()
            low.zero_grad()
            low(features(step, rank)["x"].bfloat16()).backward()
            for exact, rounded in zip(master.parameters(), low.parameters()):
                term = rounded.grad.to(reduce_dtype).float() / world_size
                exact.grad = term if exact.grad is None else exact.grad + term
        optimizer.step()
        optimizer.zero_grad()
    return master.state_dict()


@on_ranks(2)
def test_compute_dtype_keeps_fp32_masters_and_halves_what_travels(rank):
    expected = _master_weights(2, torch.float32)
    narrow = [strategy | dict(reduce_dtype="bf16") for strategy in STRATEGIES[1:]]  # the receiver sums in fp32
    for strategy in STRATEGIES + narrow[::4]:
        torch.manual_seed(rank)
        model = autopar.compile(Net(), strategy | dict(compute_dtype="bfloat16"))
        assert train(model, features, rank)[0].dtype == torch.bfloat16
        assert_close(whole_state(model), expected, strategy)
        plan = engine_of(model).latest
        travelling = {ir.collective_of(node).dtype for graph in plan.graphs() for node in ir.gathers(graph)}
        assert travelling == ({torch.bfloat16} if strategy["zero"] else set())


@on_ranks(2)
def test_buffers_stay_exact_under_compute_dtype(rank):
    for zero in (0, 1, 3):
        torch.manual_seed(0)
        plain = Normalised()
        model = autopar.compile(copy.deepcopy(plain), dict(zero=zero, compute_dtype="bf16"))
        train(model, features, rank, steps=1)
        assert model.net[1].running_mean.dtype == torch.float32 and model.net[1].running_mean.any()
        assert torch.equal(model.seen, plain.seen.lerp(features(0, rank)["x"].bfloat16().mean(0).float(), 0.5))
        assert all(parameter.dtype == torch.float32 for parameter in model.parameters())
