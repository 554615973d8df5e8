"""Layers under a parent that runs eagerly are compiled, unless that could change anything."""

import functools

import pytest
import torch
from torch import nn

import autopar
from tests import models
from tests.cases.scripts import loop
from tests.eager.support import STAGES, Block, Stack, in_order, rows
from tests.eager.test_layers import by_the_data, checkpointed, twice, with_a_force
from tests.oracle import assert_close, assert_equals_ddp, sgd, train, train_plain, whole_state
from tests.ranks import on_ranks
from tests.validation.support import alarms_during, hidden_counter


def untraceable(route):
    return lambda self, x: route(self, x * (1 if x.sum().item() < 1e9 else 2))


def compiled_layers(model):
    lines = autopar.explain(model).validations
    return {line.partition(":")[0] for line in lines if line.startswith(("layers", "model")) and "equal" in line}


def stack(route=in_order, block=Block, depth=2):
    return functools.partial(Stack, untraceable(route), depth, block)


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return nn.functional.dropout(super().forward(self.norm(x)), 0.2)


def seeded(step, rank):
    torch.manual_seed(10 * step + rank)
    return rows(step, rank)


@pytest.mark.slow
@on_ranks(2)
def test_compiled_layers_equal_ddp_on_any_route(rank):
    for route, block in ((by_the_data, Block), (twice, Block), (with_a_force, Noisy)):
        strategies = [STAGES[0], STAGES[3] | dict(recompute="full")]
        assert compiled_layers(assert_equals_ddp(rank, stack(route, block), loop(seeded), strategies, opaque=True))


class Returns(Block):
    """Returns its input too, which a graph would copy."""

    def forward(self, x):
        return super().forward(x), x


class Reads(Block):
    factor = 1.0

    def forward(self, x):
        return super().forward(x) * self.factor


def editing(self, x):
    for layer in self.layers:
        new, old = layer(x)
        assert old is x
        x = x + new.mul_(2)
    return x


def setting(self, x):
    for layer in self.layers:
        layer.factor = float(x.detach().abs().mean())
        x = layer(x)
    return x


def mapping(self, x):
    return torch.vmap(self.layers[1])(self.layers[0](x.t().contiguous().t().requires_grad_()))


@pytest.mark.slow
@on_ranks(2)
def test_layers_stay_eager_where_a_graph_could_differ(rank):
    script = loop(rows)
    for make in (stack(editing, Returns), stack(mapping)):
        assert not compiled_layers(assert_equals_ddp(rank, make, script, STAGES[:1], opaque=True))
    assert_equals_ddp(rank, stack(setting, Reads), script, STAGES[3:], opaque=True)
    for reentrant in (False, True):
        make = stack(functools.partial(checkpointed, reentrant=reentrant), depth=4)
        _, state = train_plain(make, rows, 2)  # DDP cannot find the unused weights of a reentrant checkpoint
        torch.manual_seed(0)
        with pytest.warns(autopar.OpaqueWarning):
            train(model := autopar.compile(make(), STAGES[3]), rows, rank)
        assert_close(whole_state(model), state)
        assert compiled_layers(model) == {"layers.0"}
    for named, left in (("", set()), ("layers.0.up", {"layers.1"})):
        assert compiled_layers(assert_equals_ddp(rank, stack(), script, [dict(opaque=[named])], opaque=True)) == left


@pytest.mark.slow
@on_ranks(2)
def test_a_language_models_layers_are_compiled_until_a_collector_needs_them(rank):
    class Checks(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = models.llama(use_cache=False, attn_implementation="eager")

        def forward(self, input_ids, labels, attention_mask, asks):
            assert input_ids.max().item() < models.VOCABULARY
            output = self.model(input_ids, attention_mask, labels=labels, output_attentions=asks)
            return output.loss + sum(each.square().mean() for each in output.attentions or ())

    script = loop(lambda step, rank: models.padded_tokens(step, rank, 2, 6 + step) | dict(asks=step == 2))
    model = assert_equals_ddp(rank, Checks, script, STAGES[3:], opaque=True)
    assert compiled_layers(model) == {"model.model.layers.0", "model.model.layers.1"}


@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(1)
def test_recomputation_reaches_them(rank):
    def saved_bytes(recompute):
        model = autopar.compile(stack(block=functools.partial(Block, 8, 512), depth=3)(), dict(recompute=recompute))
        x = torch.ones(256, 8)
        model(x).backward()
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = model(x)
        del loss
        return sum(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")

    checksum_bytes = 3 * 8 * len(list(Block().parameters()))
    assert saved_bytes("none") - saved_bytes("full") >= 3 * 256 * 512 * 4 - checksum_bytes


@on_ranks(1)
def test_a_layer_that_fails_its_validation_runs_eagerly(rank):
    count = hidden_counter()

    class Ticks(Block):
        def forward(self, x):
            return super().forward(x) * count()

    model = autopar.compile(stack(block=Ticks)(), {})
    optimizer = sgd(model.parameters())
    for step in range(2):
        _, alarms = alarms_during(lambda: model(**rows(0, rank)).backward())
        assert [alarm.split()[0] for alarm in alarms] == ["layers.0"] * (step == 0)
        optimizer.zero_grad()
