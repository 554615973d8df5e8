"""Parameters that are cut along another dimension than their first train, clip, save and load as rows do."""

import contextlib
from dataclasses import replace

import pytest
import torch
import transformers as hf
from torch import nn

import autopar
from autopar import ir
from autopar.runtime.sharded import ShardedTensor
from tests import models, oracle
from tests.cases.scripts import Net
from tests.checkpoint.support import assert_same, build, contents, train
from tests.passes.support import captured, columns_plugin, compiler_for, plugin, tiny_plan
from tests.ranks import on_ranks
from tests.runtime.fake_device import fake_device
from tests.runtime.stack import Stack, batches

COLUMNS = dict(passes=["columns"])


def _assert_by_columns(model):
    matrices = [p for p in model.parameters() if isinstance(p, ShardedTensor) and p.dim() > 1 and p.local.numel()]
    assert matrices and all(len(p.local) == len(p) and p.local.shape[1] < p.shape[1] for p in matrices)


def _accumulate_clip_and_edit(model, module, rank):
    optimizer, norms = oracle.adamw(model.parameters()), []
    for step in range(3):
        with model.no_sync():
            oracle.loss_of(model(**models.features(step + 5, rank, rows=2))).backward()
        oracle.loss_of(model(**models.features(step, rank, rows=3 + step))).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        optimizer.step()
        optimizer.zero_grad()
        for parameter in module.parameters():
            parameter.data[0].mul_(0.9)
            parameter.data.clamp_(-0.3, 0.3)
    return norms


@on_ranks(3)
def test_every_stage_equals_ddp(rank):
    with columns_plugin():
        strategies = [COLUMNS | dict(zero=zero) for zero in (1, 2, 3)]
        _assert_by_columns(oracle.assert_equals_ddp(rank, Net, _accumulate_clip_and_edit, strategies))


@pytest.mark.slow
@on_ranks(4)
def test_replicas_nodes_pipelines_and_the_transport_for_gpus(rank):
    layouts = [dict(zero=3, shard_degree=2), dict(zero=2, hierarchical=2), dict(zero=3, pipeline=2)]
    strategies = [COLUMNS | layout for layout in (*layouts, dict(zero=1, pipeline=2))]
    with columns_plugin():
        _assert_by_columns(oracle.assert_equals_plain(rank, 4, Stack, batches, strategies))
        with fake_device():
            oracle.assert_equals_plain(rank, 4, Stack, batches, [strategies[0], COLUMNS | dict(zero=1)])


@pytest.mark.slow
@on_ranks(2)
def test_narrow_dtypes_give_the_numbers_of_rows(rank):
    def trained(strategy):
        torch.manual_seed(0)
        model = autopar.compile(Stack(), strategy)
        return oracle.train(model, batches, rank), oracle.whole_state(model)

    with columns_plugin():
        for strategy in (dict(zero=1, compute_dtype="bfloat16"), dict(zero=3, reduce_dtype="bfloat16")):
            assert_same(trained(COLUMNS | strategy), trained(strategy))


@pytest.mark.slow
@on_ranks(3)
def test_checkpoints_pass_between_columns_rows_and_one_process(rank, tmp_path):
    layouts = [COLUMNS | dict(zero=3), dict(zero=3), COLUMNS | dict(zero=1, shard_degree=3)]
    with columns_plugin():
        for index, layout in enumerate(layouts):
            model, optimizers = build(layout)
            train(model, optimizers, rank, range(2))
            autopar.save(tmp_path / str(index), model, optimizers)
            saved = contents(model, optimizers)
            for other in (None, *layouts):
                model, optimizers = build(other, seed=1)
                autopar.load(tmp_path / str(index), model, optimizers)
                found = contents(model, optimizers)
                # Each rank gets its own running statistics back.
                assert_same(*({k: v for k, v in each.items() if "running" not in k} for each in (found, saved)))


@on_ranks(2)
def test_experts_load_from_a_hugging_face_folder_into_columns(rank, tmp_path):
    torch.manual_seed(0)
    original = models.mixtral()
    if rank == 0:
        original.save_pretrained(tmp_path)
    torch.distributed.barrier()
    with columns_plugin():
        model = autopar.compile(models.mixtral(), COLUMNS | dict(zero=3))
    autopar.load(tmp_path, model)
    _assert_by_columns(model)
    assert_same(oracle.whole_state(model), dict(original.state_dict()))


class Experts(nn.Module):
    """One large stack that two ranks cannot share by rows."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 768, 768) / 30)

    def forward(self, x):
        return (x @ self.weight).square().mean()


@on_ranks(2)
def test_a_short_first_dimension_is_not_cut(rank):
    def rows(step, rank):
        return {"x": torch.randn(2 + step, 768, generator=models.seeded(step, rank))}

    model = oracle.assert_equals_plain(rank, 2, Experts, rows, [dict(zero=1), dict(zero=3)])
    assert model.weight.local.shape == (3, 384, 768)


def test_stacked_experts_are_shared_evenly_by_256_ranks():
    with torch.device("meta"):
        model = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1))
    ids = torch.zeros(1, 16, dtype=torch.long)
    report = autopar.explain(autopar.plan(model, dict(zero=3), dict(input_ids=ids, labels=ids), 256))
    even = sum(parameter.nbytes for parameter in model.parameters()) / 256
    assert even <= report.memory.weights < 1.01 * even


def test_a_state_that_is_cut_otherwise_than_its_weight_is_refused():
    def late(plan):
        name, parameter = next(iter(plan.parameters.items()))
        plan.parameters[name] = replace(parameter, state=ir.Placements(shard=ir.Shard(1)))

    with plugin(late, after="shard_parameters"), pytest.raises(autopar.VerificationError, match="placements agree"):
        tiny_plan(zero=3, passes=["plugin"])


@pytest.mark.parametrize("fields", [dict(zero=0), dict(zero=1, pipeline=2)])
def test_a_plugin_that_cuts_what_must_stay_whole_is_named(fields):
    def everything(plan):
        for name, parameter in plan.parameters.items():
            plan.parameters[name] = replace(parameter, state=parameter.state.having(ir.Axis.SHARD, ir.Shard(1)))

    with plugin(everything, after="shard_optimizer_states"), pytest.raises(autopar.VerificationError) as caught:
        compiler_for(captured()[0], passes=["plugin"], **fields).placement()
    assert (caught.value.pass_name, caught.value.rule) == ("plugin", "placements agree")


@on_ranks(2)
def test_parameters_kept_from_before_an_unsharded_block_are_the_models_within_it(rank):
    def script(model, module, rank):
        kept, optimizer, seen = list(module.parameters()), oracle.sgd(module.parameters()), []
        for step in range(2):
            model(**models.features(step, rank)).backward()
            optimizer.step()
            with autopar.unsharded(model) if model is module else contextlib.nullcontext(), torch.no_grad():
                torch._foreach_mul_(kept, 0.9)
                kept[0][0].add_(0.1)
                next(module.parameters()).sub_(0.05)
                seen += [kept[0].clone(), kept[0].norm(), next(module.parameters()).clone()]
        return seen

    with columns_plugin():
        strategies = [dict(zero=1), COLUMNS | dict(zero=1), dict(zero=3), dict(pipeline=2)]
        oracle.assert_equals_ddp(rank, Net, script, strategies)
