"""Models built on the meta device."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from tests import models, oracle, ranks


def on_meta(make, **options):
    with torch.device("meta"):
        return make(**options)


def everything(model):
    with autopar.unsharded(model):
        return {name: t.detach().clone() for name, t in (*model.named_parameters(), *model.named_buffers())}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.BatchNorm1d(8)
        self.attention, self.head = nn.MultiheadAttention(8, 2), nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        self.scale, self.turn = nn.Parameter(torch.empty(())), nn.Parameter(torch.empty(5, 3))
        self.register_buffer("mask", torch.empty(3, dtype=torch.bool))
        self.table = torch.empty(4)

    def reset_parameters(self):
        self.scale.data.fill_(random.random())
        self.turn = nn.Parameter(nn.init.orthogonal_(torch.empty(5, 3)))
        self.mask.fill_(True)
        self.table = torch.arange(4.0)


MAKERS = {"plain": Plain, "llama": models.llama, "vit": models.vit}


def first_values(rank, world_size, strategies):
    found = []
    for strategy in strategies:
        torch.manual_seed(rank)
        found.append({name: everything(autopar.compile(on_meta(make), strategy)) for name, make in MAKERS.items()})
    return found


def test_values_depend_only_on_the_seed_of_rank_0():
    ((expected,),) = ranks.run(1, first_values, [dict(zero=0)])
    two = [dict(zero=0), dict(zero=1), dict(zero=3, partition="greedy_even")]
    three = [dict(zero=2, partition="use_order", compute_dtype="bf16"), dict(zero=3)]
    for found in ranks.run(2, first_values, two) + ranks.run(3, first_values, three):
        torch.testing.assert_close(found, [expected] * len(found), atol=0, rtol=0)


def resembles_and_trains(rank, world_size):
    for name, (make, batches) in models.MODELS.items():
        torch.manual_seed(0)
        real, model = make(), autopar.compile(on_meta(make), dict(zero=3))
        values = everything(model)
        assert values.keys() == {key for key, _ in (*real.named_parameters(), *real.named_buffers())}  # ties are kept
        for key, buffer in real.named_buffers():
            assert torch.equal(values[key], buffer), key
        for key, parameter in real.named_parameters():
            assert torch.equal(values[key] == 0, parameter == 0), key
            assert float(values[key].norm()) == pytest.approx(float(parameter.detach().norm()), rel=0.4), key
        if name == "llama":
            with autopar.unsharded(model):
                start = copy.deepcopy(model)
            losses, state = oracle.train_plain(lambda start=start: start, batches, world_size)
            oracle.assert_close(oracle.train(model, batches, rank), losses[rank])
            oracle.assert_close(oracle.whole_state(model), state)

    torch.manual_seed(rank)
    one, two = (autopar.compile(on_meta(Plain), dict(zero=3)) for _ in range(2))
    assert one.head.weight is one.embed.weight and torch.equal(one.table, torch.arange(4.0))
    assert everything(one)["embed.weight"].std() > 0.7  # the embedding's rule, not the head's
    assert not torch.equal(everything(one)["embed.weight"], everything(two)["embed.weight"])
    return torch.rand(()).item()


def test_a_meta_model_starts_like_a_real_one_and_ranks_keep_their_own_randomness():
    first, second = ranks.run(2, resembles_and_trains)
    assert first != second


class PeakBytes(TorchDispatchMode):
    """The most bytes that plain tensors hold at once, those inside sharded tensors' operators included."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peak_share(rank, world_size):
    shares = []
    for zero in (3, 0):
        model = on_meta(models.llama, hidden_size=64, intermediate_size=128, num_hidden_layers=6)
        with PeakBytes() as counted:
            autopar.compile(model, dict(zero=zero))
        shares.append(counted.peak / sum(4 * parameter.numel() for parameter in model.parameters()))
    return shares


def test_no_rank_ever_holds_the_whole_model():
    for sharded, replicated in ranks.run(4, peak_share):
        assert 0.24 < sharded < 0.35 and replicated >= 1


def partly_meta(rank, world_size):
    for zero in (0, 1, 3):
        torch.manual_seed(0)
        model = models.llama()
        for parameter in model.parameters():
            nn.init.uniform_(parameter, 2, 3)
        expected = copy.deepcopy(model.state_dict())
        model.lm_head.to("meta")
        model.extra = nn.Linear(3, 3)
        model.extra.bias = nn.Parameter(torch.empty(3, device="meta"))
        expected["extra.weight"] = model.extra.weight.detach().clone()
        state = oracle.whole_state(autopar.compile(model, dict(zero=zero)))
        assert 0.015 < state["lm_head.weight"].std() < 0.025 and state["extra.bias"].abs().max() < 1
        del expected["lm_head.weight"]
        assert all(torch.equal(state[name], value) for name, value in expected.items())


def test_a_partly_meta_model_keeps_its_real_tensors():
    ranks.run(2, partly_meta)


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.gain, self.partly = nn.Linear(2, 2), nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(4))
        self.register_buffer("positions", torch.arange(4))
        self.register_buffer("mask", torch.ones(4, dtype=torch.bool), persistent=False)
        self.table = torch.ones(2)

    def reset_parameters(self):
        self.partly[:2] = 1


def refusals(rank, world_size):
    for zero in (0, 3):
        with pytest.raises(autopar.UninitialisedError, match=r"initialised gain, partly, positions, mask, table\. "):
            autopar.compile(on_meta(Forgetful), dict(zero=zero))
    with pytest.raises(autopar.RankError, match="meta device"):
        autopar.compile(nn.Linear(2, 2, device="meta" if rank else "cpu"), dict(zero=3))


def test_what_nothing_initialises_is_named_on_every_rank():
    ranks.run(2, refusals)
