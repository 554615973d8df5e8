"""Weights that a tensor group has split are stored under their own names and shapes, and load under any layout."""

import itertools

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import autopar
from autopar.cli import main
from tests import models, ranks
from tests.checkpoint.support import assert_same, contents, shard_files
from tests.checkpoint.test_dcp import by_name
from tests.experts.mixtures import family
from tests.oracle import adamw, assert_close, loss_of
from tests.passes.support import columns_plugin


def gpt2(**more):
    """Queries, keys and values are fused by columns, and three ranks get 3, 3 and 2 of the heads."""
    return models.gpt2(n_head=8, n_layer=1, **more)


def mixtral():
    return family("mixtral", num_local_experts=5, tie_word_embeddings=True)


class Woven(nn.Module):
    """Its heads alternate, so a member has 25 runs of one column of `up`, and of one element of `bias`."""

    def __init__(self):
        super().__init__()
        self.embed, self.down = nn.Embedding(models.VOCABULARY, 8), nn.Linear(50, 8)
        self.up, self.bias = nn.Parameter(torch.randn(8, 50)), nn.Parameter(torch.randn(50))
        self.drop, self.scale = nn.Dropout(0.2), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, input_ids, labels):
        self.seen += input_ids.sum()
        heads = (self.embed(input_ids) @ self.up + self.bias).unflatten(-1, (25, 2)).mT.softmax(-1)
        return (self.down(self.drop(heads.flatten(-2))) * self.scale).square().mean()


def build(make, strategy=None, seed=0, example=None):
    torch.manual_seed(seed)
    model = autopar.compile(make(), strategy, example=example) if strategy else make()
    return model, [adamw(model.parameters())]


def train(model, optimizers, index, steps):
    for step in steps:
        loss_of(model(**models.tokens(step, index))).backward()
        optimizers[0].step()
        model.zero_grad()


def most_runs(model):
    layouts = [parameter.placed for parameter in model.parameters()]
    return max(len(list(layout.split.cut.runs(0))) for layout in layouts if layout.split)


def plain_checkpoint(make, folder):
    model, optimizers = build(make, seed=9)
    train(model, optimizers, 0, range(2))
    autopar.save(folder, model, optimizers)
    return contents(model, optimizers)


def _relay(rank, world_size, make, folder, strategies, first):
    """Each layout loads what the one before it saved, and saves it again."""
    found = []
    for number, strategy in enumerate(strategies, first):
        with columns_plugin():
            model, optimizers = build(make, strategy, rank, models.tokens(0, 0))
        autopar.load(folder / str(number), model, optimizers)
        assert "tensor" not in strategy or most_runs(model) == (25 if make is Woven else 3)
        saving = autopar.save(folder / str(number + 1), model, optimizers, wait=bool(number % 2))
        autopar.export(folder / f"{number + 1}.safetensors", model)
        found.append((contents(model, optimizers), autopar.state_dict(model, optimizers[0])))
        if saving:
            saving.result()
    return found


def assert_relays(make, folder, jobs):
    """Pass a plain process's checkpoint through each job's strategies, and compare everything on the way with it."""
    expected, found = plain_checkpoint(make, folder / "0"), []
    for world_size, strategies in jobs:
        results = ranks.run(world_size, _relay, make, folder, strategies, len(found))
        for held, _ in itertools.chain(*results):
            assert_same(held, expected, strategies)
        found += results[0]
    for number, (_, gathered) in enumerate(found, 1):
        path, out = folder / str(number), folder / "out.safetensors"
        model, optimizers = build(make)
        autopar.load(path, model, optimizers)
        assert_same(contents(model, optimizers), expected, number)
        assert list(gathered["model"]) == list(model.state_dict())
        assert_same(gathered["model"], model.state_dict(), number)
        assert_same(gathered["optimizer"]["state"], optimizers[0].state_dict()["state"], number)
        assert main(["checkpoint", "verify", str(path)]) == main(["checkpoint", "export", str(path), str(out)]) == 0
        assert out.read_bytes() == (folder / f"{number}.safetensors").read_bytes()
        weights = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
        assert_same(safetensors.torch.load_file(out), weights, number)
        parts = [item for file in shard_files(path) for item in safetensors.torch.load_file(file).items()]
        stored = sum(tensor.numel() for key, tensor in parts if key.startswith("model/"))
        assert stored == sum(tensor.numel() for tensor in weights.values())


def test_fused_and_uneven_heads_go_between_degrees_and_to_one_process(tmp_path):
    assert_relays(gpt2, tmp_path, [(3, [dict(tensor=3)]), (4, [dict(tensor=2, zero=3)])])


@pytest.mark.slow
def test_many_runs_go_through_every_stage_and_partition(tmp_path):
    strategies = [
        dict(tensor=2, zero=3),
        dict(tensor=2, zero=0, shared_batch=True),
        dict(zero=3),
        dict(tensor=2, zero=3, passes=["columns"]),
        dict(tensor=2, zero=1),
        dict(tensor=2, zero=2, partition="greedy_even"),
        dict(tensor=2, zero=3, partition="use_order"),
    ]
    assert_relays(Woven, tmp_path, [(4, strategies)])


def two_layers():
    return models.gpt2(n_head=4)


@pytest.mark.slow
def test_a_pipeline_of_tensor_groups_trades_checkpoints(tmp_path):
    assert_relays(two_layers, tmp_path, [(4, [dict(tensor=2, pipeline=2)])])


def _resume(rank, world_size, folder, strategy):
    index = autopar.data_parallel(strategy)[0]
    model, optimizers = build(Woven, strategy, rank)
    train(model, optimizers, index, range(2))
    assert most_runs(model) == 25
    saving = autopar.save(folder, model, optimizers, {"rank": rank}, wait=False)
    train(model, optimizers, index, range(2, 4))
    saving.result()
    expected = model.seen.clone(), torch.get_rng_state(), contents(model, optimizers)
    for calls in (0, 1):  # the parameters are plain until the first
        model, optimizers = build(Woven, strategy, 50 + rank)
        train(model, optimizers, index, range(calls))
        assert autopar.load(folder, model, optimizers) == {"rank": rank}
        train(model, optimizers, index, range(2, 4))
        assert_same((model.seen.clone(), torch.get_rng_state(), contents(model, optimizers)), expected, calls)


@pytest.mark.parametrize("shared_batch", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_resumes_bit_for_bit_before_and_after_the_first_call(tmp_path, shared_batch):
    ranks.run(2, _resume, tmp_path, dict(tensor=2, shared_batch=shared_batch))


def _pretrained(rank, world_size, folder, make, strategy):
    expected, batch = build(make)[0], models.tokens(0, rank)
    with torch.device("meta"):
        model = make()
    autopar.load(folder / "in", autopar.compile(model, strategy, example=batch))
    assert_same(contents(model), contents(expected))
    assert_close(model(**batch).loss, expected(**batch).loss)
    if rank == 0:
        with pytest.raises(autopar.UsageError, match=r"autopar\.unsharded"):
            model.save_pretrained(folder / "refused")
    with autopar.unsharded(model):
        model.save_pretrained(folder / "out")


@pytest.mark.slow
@pytest.mark.parametrize(("make", "strategy"), [(gpt2, dict(tensor=2)), (mixtral, dict(expert=2))])
def test_a_folder_loads_into_a_meta_built_model_and_comes_out_again(tmp_path, make, strategy):
    model = build(make)[0]
    model.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    ranks.run(2, _pretrained, tmp_path, make, strategy)
    assert_same(contents(type(model).from_pretrained(tmp_path / "out")), contents(model))


def _through_dcp(rank, world_size, make, folder):
    plain, optimizers = build(make, seed=9)
    train(plain, optimizers, 0, range(2))
    expected = contents(plain, optimizers)
    dcp.save(by_name(plain, optimizers[0]), checkpoint_id=folder / "plain")
    model, optimizers = build(make, dict(tensor=2, zero=3), example=models.tokens(0, 0))
    autopar.load(folder / "plain", model, optimizers, allow_pickle=True)
    assert_same(contents(model, optimizers), expected)
    dcp.save(by_name(model, optimizers[0]), checkpoint_id=folder / "split")
    plain, optimizers = build(make)
    autopar.load(folder / "split", plain, optimizers, allow_pickle=True)
    assert_same(contents(plain, optimizers), expected)
    for parameter in model.parameters():
        parameter.detach().zero_()
    dcp.load(dict(app=dict(model=model.state_dict())), checkpoint_id=folder / "split")
    assert_same(contents(model), contents(plain))


@pytest.mark.slow
@pytest.mark.parametrize("make", [gpt2, Woven])
def test_torchs_checkpoints_go_both_ways(tmp_path, make):
    ranks.run(4, _through_dcp, make, tmp_path)


@pytest.mark.slow
def test_experts_go_between_degrees_and_to_one_process(tmp_path):
    assert_relays(mixtral, tmp_path, [(3, [dict(expert=3)]), (4, [dict(expert=2, zero=3), dict(zero=2)])])
