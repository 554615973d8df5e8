"""What is saved under one layout loads under any other, and the same layout resumes bit for bit."""

import collections
import functools
import random
import warnings

import numpy
import pytest
import safetensors
import torch
from torch import nn

import autopar
from autopar.checkpoint import tensorfile
from autopar.runtime.sharded import ShardedTensor
from tests import ranks
from tests.checkpoint.support import Net, adamw, assert_same, batch, build, contents, shard_files, train, whole

LAYOUTS = [dict(zero=0), dict(zero=1), dict(zero=2, partition="greedy_even"), dict(zero=3)]


def muon_and_adam(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, lr=0.01), torch.optim.NAdam(rest)]


def adafactor(model):
    return [torch.optim.Adafactor(model.parameters())]


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)]


def _save_each(rank, world_size, folder, layouts, optimizers):
    saved = {}
    for index, layout in enumerate(layouts):
        model, own = build(layout, optimizers, seed=index)
        train(model, own, rank, range(2))
        own[0].param_groups[0]["lr"] = 0.003
        autopar.save(path := folder / f"{world_size}-{index}", model, own, {"step": 2})
        saved[path] = contents(model, own)
    return saved


def _load_each(rank, world_size, saved, layouts, optimizers):
    for layout in layouts:
        model, _ = build(layout, optimizers, seed=99)
        for path, expected in saved.items():
            own = optimizers(model)
            assert autopar.load(path, model, own) == {"step": 2}
            for parameter, state in own[0].state.items():
                if isinstance(parameter, ShardedTensor) and parameter.dim() == 2 and "exp_avg" in state:
                    assert state["exp_avg"].local.shape == parameter.local.shape
            assert_same(contents(model, own), expected, (path.name, layout))
            train(model, own, rank, [2])


@pytest.mark.slow
@pytest.mark.parametrize("optimizers", [adamw, muon_and_adam, adafactor])
def test_any_layout_loads_under_any_other_into_a_fresh_optimizer(tmp_path, optimizers):
    hybrid = [dict(zero=3, shard_degree=2), dict(zero=1, shard_degree=2, partition="use_order")]
    saved = _save_each(0, 1, tmp_path, [None], optimizers)
    saved |= ranks.run(2, _save_each, tmp_path, LAYOUTS, optimizers)[0]
    if optimizers is adamw:
        saved |= ranks.run(4, _save_each, tmp_path, hybrid, optimizers)[0]
        ranks.run(4, _load_each, saved, hybrid[:1], optimizers)
    ranks.run(3, _load_each, saved, LAYOUTS[1:], optimizers)
    _load_each(0, 1, saved, [None], optimizers)


def _run(rank, layout, optimizers, path, stop, resume):
    """Draws from every generator, and stops midway through warm-up."""
    model, own = build(layout, optimizers, seed=rank + 100 * resume, make=functools.partial(Net, dropout=0.3))
    random.seed(rank + 100 * resume)
    numpy.random.seed(rank + 100 * resume)
    schedules = torch.optim.lr_scheduler
    phases = [schedules.LinearLR(own[0], 0.1, total_iters=4), schedules.MultiStepLR(own[0], [1])]
    scheduler, scaler = schedules.SequentialLR(own[0], phases, [4]), torch.amp.GradScaler("cpu", growth_interval=3)
    start, log = 0, []
    if resume:
        extra = autopar.load(path, model, own)
        scheduler.load_state_dict(extra["scheduler"])
        scaler.load_state_dict(extra["scaler"])
        start, log = extra["step"], extra["log"]
    for step in range(start, stop):
        model.zero_grad()
        loss = model(batch(random.randrange(99) + numpy.random.randint(99), rank))
        scaler.scale(loss).backward()
        for optimizer in own:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        log.append((loss.item(), own[0].param_groups[0]["lr"], scaler.get_scale()))
        if step == 1:
            extra = {"step": 2, "log": log, "scheduler": scheduler.state_dict(), "scaler": scaler.state_dict()}
            autopar.save(path, model, own, extra)
    return log, contents(model, own)


def _resume(rank, world_size, path):
    cases = [(layout, adamw) for layout in LAYOUTS] + [(dict(zero=3), o) for o in (adafactor, muon_and_adam, sgd)]
    for layout, optimizers in cases:
        expected = _run(rank, layout, optimizers, path, 6, resume=False)
        assert_same(_run(rank, layout, optimizers, path, 6, resume=True), expected, (layout, optimizers))


@pytest.mark.slow
def test_resuming_midway_through_warm_up_is_bit_identical_with_dropout(tmp_path):
    ranks.run(2, _resume, tmp_path)


def _own_state(rank, world_size, path):
    model, own = build(dict(zero=1))
    train(model, own, rank, range(1))
    with torch.no_grad():
        model(batch(5, rank))  # moves each rank's running mean its own way
    mean, average = model.norm.running_mean.clone(), {"hidden": model.hidden.weight.detach() * 0.5}
    autopar.save(path, model, own, {"rank": rank, "order": torch.arange(rank + 1), "average": average})
    outputs, model = model.eval()(batch(0, 0)), build(dict(zero=1), seed=1)[0]
    extra = autopar.load(path, model)
    assert_same(extra, {"rank": rank, "order": torch.arange(rank + 1), "average": {"hidden": whole(average["hidden"])}})
    assert_same(model.norm.running_mean, mean)
    if rank == 0:  # needs no other rank
        with torch.no_grad():
            assert_same(model.eval()(batch(0, 0)), outputs.detach())
    assert autopar.load(path, Net())["rank"] == rank
    return mean


def test_each_rank_gets_its_own_buffers_and_extra_and_other_counts_get_rank_0s(tmp_path):
    means = ranks.run(2, _own_state, tmp_path)
    assert not torch.equal(*means)
    model = Net()
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="2 ranks .* different values of extra"):
        assert autopar.load(tmp_path, model)["rank"] == 0
    assert_same((model.norm.running_mean, torch.get_rng_state()), (means[0], before))


def _wide():
    return nn.Sequential(*(nn.Linear(1024, 1100, bias=False) for _ in range(4)))


def _count_reads(rank, world_size, path, layout):
    model, counted, fill = build(layout, sgd, seed=1, make=_wide)[0], [], tensorfile.TensorFile._fill
    tensorfile.TensorFile._fill = lambda self, offset, into: (counted.append(len(into)), fill(self, offset, into))[1]
    autopar.load(path, model)
    assert_same(contents(model), contents(build(None, sgd, make=_wide)[0]))
    return sum(counted)


def _save_wide(rank, world_size, folder):
    for name, layout in dict(whole=dict(zero=0), rows=dict(zero=3), hybrid=dict(zero=3, shard_degree=2)).items():
        autopar.save(folder / name, build(layout, sgd, make=_wide)[0], extra={"same": torch.ones(3)})


def test_each_byte_is_written_once_by_ranks_that_share_the_work_and_read_only_where_needed(tmp_path):
    total = 4 * 1024 * 1100 * 4
    ranks.run(4, _save_wide, tmp_path)
    for name in ("whole", "rows", "hybrid"):
        keys = collections.Counter()
        for file in shard_files(tmp_path / name):
            assert total / 4 < file.stat().st_size < total / 4 + 30_000
            with safetensors.safe_open(file, "pt") as opened:
                keys.update(opened.keys())
        assert keys["extra/same"] == 1
    # Weights are read twice: to check them, and into place.
    assert max(ranks.run(4, _count_reads, tmp_path / "rows", dict(zero=3))) < 2 * total / 4 + 50_000
    # Rows that begin and end within blocks.
    assert max(ranks.run(3, _count_reads, tmp_path / "hybrid", dict(zero=3))) < 2 * total * 0.6


def _inside_unsharded(rank, world_size, path):
    model, own = build(dict(zero=3))
    train(model, own, rank, range(1))
    expected = contents(model, own)
    with autopar.unsharded(model):
        autopar.save(path, model, own)
    model, own = build(dict(zero=1), seed=1)
    with autopar.unsharded(model):
        autopar.load(path, model, own)
    assert_same(contents(model, own), expected)
    model, own = build(None, seed=2)
    with torch.inference_mode():
        autopar.load(path, model, own)
    autopar.compile(model, dict(zero=2))
    assert_same(contents(model, own), expected)
    train(model, own, rank, [1])


def test_works_inside_unsharded_and_before_compile(tmp_path):
    ranks.run(2, _inside_unsharded, tmp_path)


class Stateful(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 3, 2)
        self.calls = {}
        self.register_buffer("nothing", torch.empty(0, 4))

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_strides_dtypes_and_a_modules_extra_state(tmp_path):
    model = Stateful().to(memory_format=torch.channels_last)
    model.calls = {3: (torch.ones(2), None)}
    optimizer = torch.optim.NAdam(model.parameters())
    model(torch.randn(1, 2, 3, 3)).sum().backward()
    optimizer.step()
    autopar.save(tmp_path, model, optimizer)
    for dtype in (torch.float32, torch.bfloat16):
        other = Stateful().to(dtype, memory_format=torch.channels_last)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            autopar.load(tmp_path, other, fresh := torch.optim.NAdam(other.parameters()))
        moment = fresh.state[other.weight]["exp_avg"]
        assert_same((other.weight, other.calls), (model.weight.to(dtype), model.calls))
        assert_same(moment, optimizer.state[model.weight]["exp_avg"].to(dtype))
        assert moment.stride() == other.weight.stride() == model.weight.stride()
    fresh.state[other.weight]["mu_product"] = product = torch.tensor(0.123456)  # torch would round it to bfloat16
    autopar.save(tmp_path, other, fresh)
    autopar.load(tmp_path, other, fresh)
    assert_same(fresh.state[other.weight]["mu_product"], product)
