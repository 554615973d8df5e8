"""The values that a constructor sets on the meta device are set again, or missed aloud."""

import copy

import peft
import pytest
import torch
from torch import nn

import autopar
from tests import models, oracle, ranks
from tests.test_meta import everything, on_meta


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.inner, self.head = nn.Embedding(64, 32), nn.Linear(32, 32), nn.Linear(32, 64)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, 0, 0.02)
        if isinstance(module, nn.Linear):
            module.bias.data.zero_()

    def forward(self, ids):
        return nn.functional.cross_entropy(self.head(self.inner(self.embed(ids))), ids)


class Applies(Base):
    def __init__(self):
        super().__init__()
        self.embed.weight = self.head.weight
        self.apply(self._init_weights)


class AppliesAndResets(Base):
    def __init__(this):
        super().__init__()
        this.apply(this._init_weights)
        this.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.inner.weight, 0, 0.002)


class TiesToTheHead(Base):
    def __init__(self):
        super().__init__()
        self.embed.weight = self.head.weight


class ResetsATie(Base):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.head.weight, 0, 0.02)


class AppliesToATie(Base):
    """The head comes after the embedding, so its values are the ones that stay."""

    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        self.apply(self.fill)

    def fill(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, 0, 0.02 if isinstance(module, nn.Linear) else 3.0)


class TiesAfterApplying(Base):
    fill = AppliesToATie.fill

    def __init__(self):
        super().__init__()
        self.apply(self.fill)
        self.head.weight = self.embed.weight


class Duplicates(Base):
    def __init__(self):
        super().__init__()
        self.head.weight.data.zero_()

    def reset_parameters(self):
        nn.init.zeros_(self.head.weight)


def standard():
    layers = nn.Conv1d(32, 32, 3), nn.LSTM(32, 32), nn.Embedding(64, 32, padding_idx=0), nn.BatchNorm1d(32)
    return nn.Sequential(*layers, nn.Transformer(32, 2, 1, 1, 32, batch_first=True)).double()


def resized():
    model = models.llama()
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    return model


def lora():
    return peft.get_peft_model(models.llama(), peft.LoraConfig(target_modules=["q_proj"]))


@ranks.on_ranks(2)
def test_what_can_be_repeated_starts_like_a_real_model(rank, tmp_path):
    tied = (TiesToTheHead, ResetsATie, AppliesToATie, TiesAfterApplying)
    for make in (Applies, AppliesAndResets, *tied, Duplicates, standard, resized, lora):
        torch.manual_seed(0)
        real, model = make(), autopar.compile(on_meta(make), dict(zero=3))
        values = everything(model)
        for name, parameter in real.named_parameters():
            assert float(values[name].norm()) == pytest.approx(float(parameter.detach().norm()), rel=0.3), (make, name)
        autopar.save(tmp_path, model)


class Scales(Base):
    def __init__(self):
        super().__init__()
        self.embed.weight, self.gain = self.head.weight, nn.Parameter(torch.ones(3))
        self.apply(self._init_weights)
        for name, parameter in self.named_parameters():
            if name == "inner.weight":
                nn.init.normal_(parameter, 0, 0.002)


class Delegates(Base):
    def __init__(self, fill=lambda module: [parameter.data.fill_(2) for parameter in module.parameters()]):
        super().__init__()
        self.apply(fill)


def with_a_closure():
    def fill(layer):
        layer.bias.data.fill_(2)

    class Closed(Base):
        def __init__(self):
            super().__init__()
            fill(self.head)

    return Closed()


class FillsATie(Base):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, 0, 0.02)


class AppliesSometimes(Base):
    def __init__(self, small=True):
        super().__init__()
        if small:
            self.apply(self._init_weights)


class AddsAfterApplying(Base):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)
        self.head = nn.Linear(32, 64)


class Replaces(Base):
    def __init__(self):
        super().__init__()
        self.inner.bias = nn.Parameter(torch.ones(32))
        self.embed = nn.Embedding.from_pretrained(torch.ones(64, 32))


class Copies(Base):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.inner.weight)
        self.inner = copy.deepcopy(self.inner)


def zero(layer):
    layer.weight.data.zero_()


class Gate(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        zero(self)


class Truncated(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        nn.init.trunc_normal_(self.weight, std=0.02)


def edited(make, edit):
    def build():
        edit(model := make())
        return model

    return build


ALL = "embed.weight, inner.weight, inner.bias, head.weight, head.bias"
MISSED = [
    (Scales, "gain, inner.weight"),
    (edited(Base, lambda model: setattr(model, "gain", nn.Parameter(torch.ones(3)))), "gain"),
    (FillsATie, "embed.weight, head.weight"),
    (AppliesSometimes, ALL),
    (Delegates, ALL),
    (with_a_closure, ALL),
    (edited(Base, lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(64)))), "head.bias"),
    (AddsAfterApplying, ALL),
    (Replaces, "embed.weight, inner.bias"),
    (Copies, "inner.weight, inner.bias"),
    (edited(Base, lambda model: setattr(model, "inner", Gate())), "inner.weight, inner.bias"),
    (edited(Base, lambda model: setattr(model, "inner", Truncated())), "inner.weight(, inner.bias)?"),
    (edited(Base, lambda model: nn.init.zeros_(model.head.bias)), "head.bias"),
    (edited(Applies, lambda model: setattr(model, "inner", nn.Linear(32, 32))), "inner.weight"),
    (edited(models.llama, lambda model: nn.init.eye_(model.model.layers[0].mlp.up_proj.weight)), r"\S+up_proj.weight"),
]


@pytest.mark.parametrize("strategy", [dict(zero=0), dict(zero=3, partition="greedy_even")], ids=str)
@ranks.on_ranks(2)
def test_what_cannot_be_repeated_is_named_on_every_rank(rank, tmp_path, strategy):
    for make, names in MISSED:
        model = autopar.compile(on_meta(make), strategy)
        with pytest.raises(autopar.UninitialisedError, match=f"device, and {names} have no values"):
            model(torch.arange(4))
    for call in (autopar.save, autopar.export):
        with pytest.raises(autopar.UninitialisedError):
            call(tmp_path, model)


@pytest.mark.parametrize("zero", [1, 3])
@ranks.on_ranks(2)
def test_a_checkpoint_or_the_script_can_give_those_values(rank, tmp_path, zero):
    def batches(step, rank):
        return {"ids": torch.randint(64, (4,), generator=models.seeded(step, rank))}

    torch.manual_seed(0)
    autopar.save(tmp_path / str(rank), Scales())
    torch.distributed.barrier()
    losses, state = oracle.train_plain(Scales, batches, 2)
    model = autopar.compile(on_meta(Scales), dict(zero=zero))
    autopar.load(tmp_path / "0", model)
    oracle.assert_close(oracle.train(model, batches, rank), losses[rank])
    oracle.assert_close(oracle.whole_state(model), state)

    model = autopar.compile(on_meta(Scales), dict(zero=zero))
    nn.init.ones_(model.gain)
    with pytest.raises(autopar.UninitialisedError, match=r"and inner\.weight have"):
        model(**batches(0, rank))
    nn.init.zeros_(model.inner.weight)
    assert model(**batches(0, rank)).item() == pytest.approx(torch.tensor(64.0).log().item())
