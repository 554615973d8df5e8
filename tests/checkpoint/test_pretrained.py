"""Whole weights go out to, and come in from, Hugging Face's folders."""

import json
import tracemalloc

import pytest
import safetensors.torch
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from tests import models, ranks
from tests.checkpoint.support import Net, assert_same, build, contents

NAMES = list(models.MODELS)


def _made(name, seed):
    torch.manual_seed(seed)
    return models.MODELS[name][0]()


def _assert_opens_as(folder, expected):
    opened, report = type(expected).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert_same(contents(opened), contents(expected), folder)
    assert len(list(opened.parameters())) == len(list(expected.parameters()))


def _export(rank, world_size, folder):
    for name, layout in zip(NAMES, 2 * [dict(zero=3), dict(zero=1), dict(zero=3, partition="greedy_even")]):
        autopar.export(folder / name, autopar.compile(_made(name, rank), layout))
    model = build(dict(zero=3))[0]
    autopar.export(folder / "net.safetensors", model)
    model = autopar.compile(_made("gpt2", rank), dict(zero=3))
    if rank == 0:
        with pytest.raises(autopar.Error, match=r"autopar\.(unsharded|export)"):
            model.save_pretrained(folder / "refused")
    with autopar.unsharded(model):
        model.save_pretrained(folder / "unsharded")


def test_from_pretrained_opens_an_export_with_its_ties(tmp_path):
    ranks.run(2, _export, tmp_path)
    for name in NAMES:
        _assert_opens_as(tmp_path / name, _made(name, 0))
    _assert_opens_as(tmp_path / "unsharded", _made("gpt2", 0))
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "gpt2/model.safetensors")
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "llama")) is transformers.LlamaForCausalLM
    assert_same(safetensors.torch.load_file(tmp_path / "net.safetensors"), contents(build()[0]))


def _load_into_meta(rank, world_size, folder):
    for name in NAMES:
        with torch.device("meta"):
            model = _made(name, 1)
        assert autopar.load(folder / name, autopar.compile(model, dict(zero=3))) is None
        expected = _made(name, 0).bfloat16().float() if name == "bert" else _made(name, 0)
        assert_same(contents(model), contents(expected), name)
        if name == "llama":  # its rotary table is in no file
            batch = models.tokens(0, rank)
            torch.testing.assert_close(model(**batch).loss, expected(**batch).loss)


def test_a_folder_loads_into_the_shards_of_a_meta_built_model(tmp_path):
    for name in NAMES:
        model = _made(name, 0).to(torch.bfloat16 if name == "bert" else torch.float32)
        model.save_pretrained(tmp_path / name, max_shard_size="20KB")
    assert len(list((tmp_path / "mixtral").glob("*.safetensors"))) > 1
    ranks.run(3, _load_into_meta, tmp_path)


def test_folders_as_the_hub_keeps_them(tmp_path):
    """Old names, no prefix, buffers that are gone, and links into the cache."""
    expected, snapshot = _made("gpt2", 0), tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    old = expected.transformer.state_dict() | {"h.0.attn.bias": torch.ones(4, 4)}
    safetensors.torch.save_file(old, tmp_path / "blobs/1")
    (snapshot / "model.safetensors").symlink_to("../../blobs/1")
    autopar.load(snapshot, model := _made("gpt2", 1))
    assert_same(contents(model), contents(expected))

    expected = contents(_made("bert", 0))
    old = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor for name, tensor in expected.items()}
    safetensors.torch.save_file(old, tmp_path / "bert.safetensors")
    autopar.load(tmp_path / "bert.safetensors", model := _made("bert", 1))
    assert_same(contents(model), expected)


def test_a_bad_folder_changes_nothing(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    autopar.export(tmp_path, Net())
    model, index = Net(), folder / "model.safetensors.index.json"
    before = contents(model)
    (folder / "cut.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-1])
    for name, pattern in {
        "../model.safetensors": "leads outside",
        str(tmp_path / "model.safetensors"): "leads outside",
        "absent.safetensors": "absent.safetensors is missing",
        "cut.safetensors": "cut.safetensors is damaged",
        3: "index.json is damaged",
    }.items():
        index.write_text(json.dumps({"weight_map": {"scale": name}}))
        with pytest.raises(autopar.CheckpointError, match=pattern):
            autopar.load(folder, model)
    assert_same(contents(model), before)


class Allocations(TorchDispatchMode):
    """The most bytes that tensors made in here held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not any(value.alias_info for value in func._schema.returns):
            self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
            self.live[StorageWeakRef(result.untyped_storage())] = result.nbytes
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def _peak(work):
    tracemalloc.start()
    with Allocations() as allocations:
        work()
    python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return allocations.peak + python


def _peaks(rank, world_size, folder):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 1024, bias=False) for _ in range(24)))
    autopar.compile(model, dict(zero=3))
    calls = [(autopar.export, "out"), (autopar.load, "out"), (autopar.save, "saved"), (autopar.load, "saved")]
    peaks = [_peak(lambda call=call, name=name: call(folder / name, model)) for call, name in calls]
    return max(peaks), _peak(lambda: contents(model))


def test_no_rank_needs_room_for_more_than_a_few_tensors(tmp_path):
    tensor = 512 * 1024 * 4
    for peak, whole_model in ranks.run(2, _peaks, tmp_path):
        assert peak < 4 * tensor < 24 * tensor <= whole_model
