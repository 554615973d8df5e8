"""The files: their checksums, what they may hold, and what is refused."""

import collections
import json
import pathlib
import re
import zlib

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar.checkpoint import sources, tensorfile, values
from autopar.checkpoint.manifest import MANIFEST
from tests import ranks
from tests.checkpoint.support import Net, assert_same, build, contents, flip, shard_files, train


@pytest.fixture
def saved(tmp_path):
    model, optimizers = build()
    train(model, optimizers, 0, range(1))
    autopar.save(tmp_path / "saved", model, optimizers, {"order": torch.arange(4)})
    return tmp_path / "saved"


def assert_refused(path, pattern, model=None, optimizers=None, **options):
    if model is None:
        model, optimizers = build(seed=1)
        train(model, optimizers, 0, [7])
    before = contents(model, optimizers or ())
    with pytest.raises(autopar.CheckpointError, match=pattern):
        autopar.load(path, model, optimizers, **options)
    assert_same(contents(model, optimizers or ()), before)


def edit(path, change):
    """Change the manifest, and keep its checksum right."""
    outer = json.loads((path / MANIFEST).read_text())
    change(outer["body"])
    outer["crc32"] = zlib.crc32(json.dumps(outer["body"], separators=(",", ":")).encode())
    (path / MANIFEST).write_text(json.dumps(outer))


def test_a_flipped_bit_or_a_cut_anywhere_names_the_file(saved):
    model, optimizers = build(seed=1)
    for file in (saved / MANIFEST, *shard_files(saved)):
        good = file.read_bytes()
        start = 8 + int.from_bytes(good[:8], "little") if file.name != MANIFEST else 0
        for position in [0, 7, *range(8, len(good), len(good) // 40), *range(start, start + 1600, 53), -1]:
            flip(file, position)
            try:
                assert_refused(saved, re.escape(str(file)), model, optimizers)
            except pytest.fail.Exception:
                raise AssertionError(f"byte {position} of {file.name} is not checked") from None
            file.write_bytes(good)
        for size in (0, 5, len(good) // 2, len(good) - 1):
            file.write_bytes(good[:size])
            assert_refused(saved, re.escape(f"{file} is damaged"), model, optimizers)
        file.write_bytes(good)
    file.unlink()
    assert_refused(saved, re.escape(f"{file} is missing"))


def test_a_newer_version_is_refused(saved):
    (saved / MANIFEST).write_text(json.dumps({"format": "autopar-checkpoint", "version": 3}))
    assert_refused(saved, "version 3, .* up to version 2.\nUpgrade")


def test_nothing_outside_the_directory_is_read(saved):
    (file,) = shard_files(saved)
    file.symlink_to(file.rename(saved.parent / "outside"))
    assert_refused(saved, "leads outside")
    edit(saved, lambda body: body.update(shards="../saved/" + body["shards"]))
    assert_refused(saved, "no part of a checkpoint")


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body["configs"].update({"../config.json": ""}),
        lambda body: body["tensors"]["optimizer/0/scale/step"].update(shape=[1, 2**50]),
        lambda body: body["tensors"]["model/embed.weight"].update(grid=len(body["grids"])),
        lambda body: body["tensors"]["model/embed.weight"].update(grid=body["tensors"]["model/scale"]["grid"]),
        lambda body: body["grids"][0].update(cuts=[[0, 3, 3]], ranks=[0, 0]),
        lambda body: body["grids"][body["tensors"]["model/embed.weight"]["grid"]].update(ranks=[1]),
        lambda body: body["grids"][body["tensors"]["model/embed.weight"]["grid"]].update(ranks=[]),
        lambda body: body["tensors"]["model/embed.weight"].update(rank=-1),
        lambda body: body["tensors"]["model/embed.weight"].update(dtype="F64"),
        lambda body: body["optimizers"][0]["state"].update(scale={"dtype": "load"}),
        lambda body: body["owners"].update(extra=[3]),
        lambda body: body.pop("weights"),
    ],
)
def test_a_manifest_that_contradicts_itself_or_the_files_is_refused(saved, change):
    edit(saved, change)
    assert_refused(saved, "is damaged")


def test_other_paths_get_the_cause(saved):
    torch.save(Net().state_dict(), saved.parent / "model.pt")
    assert_refused(saved / "absent", "does not exist")
    assert_refused(saved.parent / "model.pt", "is a file")
    assert_refused(saved.parent, "holds 1. Give one of them, such as .*saved")
    assert_refused(shard_files(saved)[0].parent, "no checkpoint at")
    with pytest.raises(autopar.UsageError, match="path comes first"):
        autopar.save(Net(), saved)
    with pytest.raises(autopar.CheckpointError, match=r"not a dict\. Other state goes in extra="):
        autopar.save(saved, Net(), {"step": 1})
    with pytest.raises(autopar.CheckpointError, match="not the model's"):
        autopar.save(saved, Net(), build()[1])
    with pytest.raises(autopar.CheckpointError, match="no memory yet"):
        autopar.load(saved, Net().to("meta"))


def test_mismatches_are_listed_and_strict_false_loads_the_rest(saved):
    original, optimizers = build()
    autopar.load(saved, original, optimizers)
    model = Net()
    model.added = model.unused
    del model.unused
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    listing = r"(?s)Missing keys: added.weight\.\nUnexpected keys: unused.weight\..*saved optimizer: added.weight"
    assert_refused(saved, listing + ".*strict=False", model, [optimizer])
    with pytest.warns(UserWarning, match=listing):
        autopar.load(saved, model, optimizer, strict=False)
    assert_same(model.gate.weight, original.gate.weight)
    assert_same(optimizer.state[model.gate.weight], optimizers[0].state[original.gate.weight])
    assert optimizer.param_groups[0]["lr"] == 0.5  # its parameters come from groups with different options

    assert_refused(saved, r"embed.weight \(stored \(7, 5\), here \(7, 6\)\)", Net(width=6), strict=False)
    model = Net()
    assert_refused(saved, "is SGD, and the saved one is AdamW", model, [torch.optim.SGD(model.parameters())])
    assert_refused(saved, "grouped differently", model, [torch.optim.AdamW(model.parameters())])
    model.head.weight = nn.Parameter(torch.randn(7, 5))
    autopar.save(saved, model)
    assert_refused(saved, "state of 0 optimizers")
    assert_refused(saved, "ties model/embed.weight, model/head.weight, but their stored values differ", Net())


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    else:
        assert repr(found) == repr(expected)


@pytest.mark.parametrize("wait", [True, False])
def test_extra_comes_back_with_its_types(tmp_path, wait):
    grid = torch.arange(12.0).view(3, 4)
    extra = [
        *(None, True, 2**70, -0.0, float("inf"), float("nan"), 1j, "é\ud800", b"\0\xff", range(1, 9, 2), [(1, [2])]),
        *({1: 2, "1": 3, (1, 2): None, None: {"tensor": 1}}, {3}, frozenset({4}), pathlib.Path("a/b")),
        *(collections.Counter([3, 3]), collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])),
        *(collections.deque([1], 5), torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)),
        *(grid.T, grid[1:, ::2], grid[0, 0], grid[:0], grid[0, :1].expand(3), (grid * 1j).conj()),
        *(grid.to(dtype) for dtype in tensorfile.DTYPES.values()),
        *(numpy.float64(0.1), numpy.int8(3), numpy.bool_(True), numpy.str_("a"), numpy.str_(""), numpy.array(2)),
        *(numpy.arange(6, dtype=">u2").reshape(2, 3).T, numpy.zeros((0, 2)), numpy.random.RandomState(0).get_state()),
        *(numpy.random.default_rng(0).bit_generator.state, {1: torch.ones(1), "1": torch.zeros(1)}),
    ]
    autopar.save(tmp_path, model := nn.Linear(1, 1), extra=extra, wait=wait)
    for found, expected in zip(autopar.load(tmp_path, model), extra, strict=True):
        assert_identical(found, expected)


_ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(st.recursive(_ATOMS, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(st.text() | st.integers(), v)))
def test_any_nesting_survives_strict_json(value):
    text = json.dumps(values.encode(value, ("extra",), None), allow_nan=False)
    assert_identical(values.decode(json.loads(text), None), value)


def test_what_needs_pickle_is_refused_before_anything_is_written(tmp_path):
    model, optimizers = build()
    loop = []
    loop.append(loop)
    for value, pattern in [
        (torch.optim.lr_scheduler.StepLR(optimizers[0], 1), r"extra\['a'\]\[0\] is a .*StepLR.*its state_dict"),
        (numpy.array([None]), "only pickle"),
        (collections.namedtuple("Pair", "a b")(1, 2), "only pickle"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
        (torch.ones(1, dtype=torch.complex128), "safetensors lacks"),
        (loop, "contains itself"),
    ]:
        with pytest.raises(autopar.CheckpointError, match=pattern):
            autopar.save(tmp_path / "new", model, optimizers, {"a": [value]})
    assert not (tmp_path / "new").exists()


def _save_sharded(rank, world_size, path):
    model, _ = build(dict(zero=3))
    autopar.save(path, model)
    return contents(model)


def test_the_safetensors_library_reads_the_parts_and_few_open_files_suffice(tmp_path, monkeypatch):
    expected = ranks.run(3, _save_sharded, tmp_path)[0]
    parts = [safetensors.torch.load_file(file)["model/embed.weight"] for file in shard_files(tmp_path)]
    assert_same(torch.cat(parts), expected["embed.weight"])
    monkeypatch.setattr(sources, "_OPEN_FILES", 1)
    autopar.load(tmp_path, model := Net())
    assert_same(contents(model), expected)
