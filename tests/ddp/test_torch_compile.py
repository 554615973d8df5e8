"""`torch.compile` sends regions to Inductor, and `flex_attention` runs as the script wrote it."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import autopar
from tests.eager.support import STAGES, Block, Stack, in_order
from tests.eager.test_compiled_layers import stack
from tests.oracle import assert_close, engine_of, train, train_plain, whole_state
from tests.ranks import on_ranks

make = functools.partial(Stack, in_order, 2)


def same_rows(step, rank):
    return dict(x=torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + rank)))


def wrap_blocks(model):
    for index, block in enumerate(model.layers):
        model.layers[index] = torch.compile(block)
    return model


def in_place(*modules):
    for module in modules:
        module.compile()


def forwards(model):
    for block in model.layers:
        block.forward = torch.compile(block.forward)
    return model


WAYS = {
    "before": lambda model, shard: shard(torch.compile(model, fullgraph=True)),
    "after": lambda model, shard: torch.compile(shard(model)),
    "in place before": lambda model, shard: in_place(model) or shard(model),
    "in place after": lambda model, shard: in_place(shard(model)) or model,
    "blocks before": lambda model, shard: shard(wrap_blocks(model)),
    "blocks after": lambda model, shard: wrap_blocks(shard(model)),
    "blocks in place": lambda model, shard: in_place(*shard(model).layers) or model,
    "forwards": lambda model, shard: shard(forwards(model)),
}


def kernels(model):
    return engine_of(model).executor.regions.fuser.compilations


def plain_names(state):
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}


@pytest.mark.slow
@on_ranks(2)
def test_every_way_to_ask_reaches_inductor(rank, tmp_path):
    losses, state = train_plain(make, same_rows, 2)
    warnings.simplefilter("error", autopar.OpaqueWarning)
    counts = {}
    for name, way in WAYS.items():
        torch.manual_seed(0)
        model = way(make(), functools.partial(autopar.compile, strategy=STAGES[3]))
        assert_close(train(model, same_rows, rank), losses[rank], name)
        assert_close(plain_names(whole_state(model)), state, name)
        counts[name] = kernels(model)
        assert len(autopar.explain(model).captures) == 1, name
        autopar.save(tmp_path / name, model)
        autopar.load(tmp_path / name, model)
    assert counts["after"] == counts["before"] > counts["blocks before"] and min(counts.values()) > 0, counts
    assert "_orig_mod" not in (tmp_path / "after" / "autopar-checkpoint.json").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(2)
def test_layers_under_an_eager_root_reach_inductor(rank):
    losses, _ = train_plain(stack(), same_rows, 2)
    for name in ("after", "blocks before", "blocks in place"):
        torch.manual_seed(0)
        model = WAYS[name](stack()(), functools.partial(autopar.compile, strategy=STAGES[3]))
        assert_close(train(model, same_rows, rank), losses[rank], name)
        assert kernels(model), name


@on_ranks(1)
def test_another_backend_and_a_compiled_function_are_traced_through(rank):
    class Gated(Block):
        activation = staticmethod(torch.compile(lambda x: x * x.sigmoid(), backend="eager"))

        def forward(self, x):
            return self.activation(super().forward(x))

    losses, _ = train_plain(functools.partial(Stack, in_order, 2, Gated), same_rows, 1)
    warnings.simplefilter("error", autopar.OpaqueWarning)
    torch.manual_seed(0)
    model = autopar.compile(torch.compile(Stack(in_order, 2, Gated), backend="eager"), {})
    assert_close(train(model, same_rows, 0), losses[0])
    assert kernels(model) == 0


def documents(seed):
    owner = torch.randint(4, (128,), generator=torch.Generator().manual_seed(seed)).sort().values
    return lambda b, h, q, k: (q >= k) & (owner[q] == owner[k])


def block_mask(seed):
    return create_block_mask(documents(seed), None, None, 128, 128, device="cpu")


class Attention(nn.Module):
    """Its inputs need no gradient, since `flex_attention` has no backward on a CPU."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96).requires_grad_(False), nn.Linear(32, 32)

    def forward(self, x, mask):
        query, key, value = self.qkv(x).view(1, 128, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return self.out(flex_attention(query, key, value, block_mask=mask).transpose(1, 2).flatten(2))


class Flexible(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.where, self.heads, self.last = where, nn.ModuleList([Attention(), Attention()]), nn.Linear(32, 4)
        self.mask = block_mask(0) if where == "attribute" else None

    def forward(self, x, mask=None, owner=None):
        if self.where == "forward":
            mask = create_block_mask(lambda b, h, q, k: owner[q] == owner[k], None, None, 128, 128, device="cpu")
        return self.last(sum(head(x, mask or self.mask) for head in self.heads)).square().mean()


def flex_batches(where):
    def batches(step, rank):
        generator = torch.Generator().manual_seed(10 * step + rank)
        batch = dict(x=torch.randn(1, 128, 32, generator=generator))
        if where == "forward":
            return batch | dict(owner=torch.randint(4, (128,), generator=generator).sort().values)
        return batch | dict(mask=block_mask(10 * step + rank)) if where == "argument" else batch

    return batches


@pytest.mark.slow
@pytest.mark.parametrize("where", ["argument", "attribute", "forward", "nowhere"])
@on_ranks(2)
def test_flex_attention_equals_a_plain_process(rank, where):
    losses, state = train_plain(functools.partial(Flexible, where), flex_batches(where), 2)
    torch.manual_seed(0)
    model = autopar.compile(Flexible(where), STAGES[3])
    with pytest.warns(autopar.OpaqueWarning, match="flex_attention"):
        assert_close(train(model, flex_batches(where), rank), losses[rank])
    assert_close(whole_state(model), state)
    assert len(autopar.explain(model).captures) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(2)
def test_flex_attention_in_a_compiled_model_gets_its_kernel(rank):
    plain, batch = Flexible("argument"), flex_batches("argument")(0, rank)
    model = autopar.compile(torch.compile(Flexible("argument")), STAGES[3])
    with autopar.unsharded(model):
        plain.load_state_dict(plain_names(model.state_dict()))
    with torch.no_grad():  # the CPU's kernel is for inference
        assert_close(model(**batch), plain(**batch))
        with torch.profiler.profile() as profile:
            model(**batch)
    assert not any("softmax" in event.name for event in profile.events())
    assert any("Torch-Compiled Region" in event.name for event in profile.events())


@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(1)
def test_a_compiled_function_in_an_opaque_module_is_still_compiled_after_validation(rank):
    graphs = []

    class Gated(Block):
        activation = staticmethod(torch.compile(lambda x: x * x.cos(), backend=lambda g, _: graphs.append(g) or g))

        def forward(self, x):
            return self.activation(super().forward(x))

    model = autopar.compile(Stack(in_order, 2, Gated), dict(opaque=["layers.0"]))
    train(model, same_rows, 0)
    assert graphs
