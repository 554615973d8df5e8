"""Whatever goes wrong in a save or a load, every rank hears of it, and nothing is lost."""

import errno
import os
import resource
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.checkpoint import directory, loading, saving, tensorfile
from autopar.checkpoint.manifest import MANIFEST
from tests import ranks
from tests.checkpoint.support import assert_same, build, contents, flip, shard_files, train
from tests.comm.processes import outcomes


def _trained(rank, steps=1, **strategy):
    model, optimizers = build(dict(zero=3) | strategy)
    train(model, optimizers, rank, range(steps))
    return model, optimizers


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def _die_at_call(owner, name, number):
    original, calls = getattr(owner, name), iter(range(1, 1000))
    setattr(owner, name, lambda *a, **k: _die() if next(calls) == number else original(*a, **k))


#: The rank that dies, and the call before which it does. The last two come after the commit.
PHASES = {
    "agreeing": (1, saving, "_agree", 1),
    "making the folder": (0, directory.secrets, "token_hex", 1),
    "writing on rank 0": (0, tensorfile.zlib, "crc32", 9),
    "writing on rank 1": (1, tensorfile.zlib, "crc32", 9),
    "syncing": (1, os, "fsync", 1),
    "writing the manifest": (0, os, "fsync", 2),
    "renaming": (0, os, "replace", 1),
    "syncing the rename": (0, directory, "sync_directory", 3),
    "removing the old": (0, os, "unlink", 2),
}


def _killed(rank, path, phase, wait):
    model, optimizers = build(dict(zero=3))
    for version in (1, 2):
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, version)
        victim, owner, name, number = PHASES[phase]
        if version == 2 and rank == victim:
            _die_at_call(owner, name, number)
        if pending := autopar.save(path, model, optimizers, version, wait=wait):
            pending.result()


@pytest.mark.parametrize(("phase", "wait"), [*((phase, True) for phase in PHASES), ("syncing", False)])
def test_a_rank_killed_in_any_phase_leaves_a_whole_checkpoint(tmp_path, phase, wait):
    victim = PHASES[phase][0]
    (message,) = outcomes(2, _killed, tmp_path, phase, wait, without=[victim])
    assert f"rank {victim}" in message.lower()
    model, optimizers = build()
    version = 2 if phase in list(PHASES)[-2:] else 1
    assert autopar.load(tmp_path, model, optimizers) == version
    assert all((parameter == version).all() for parameter in model.parameters())
    autopar.save(tmp_path, model)
    assert len(list(tmp_path.glob("shards-*"))) == 1


def _killed_in_first_save(rank, path):
    model, optimizers = build(dict(zero=3))
    if rank == 0:
        os.replace = _die
    autopar.save(path, model, optimizers)


def test_a_half_written_directory_is_called_incomplete_and_can_be_saved_over(tmp_path):
    outcomes(2, _killed_in_first_save, tmp_path, without=[0])
    model, optimizers = build()
    with pytest.raises(autopar.CheckpointError, match="is incomplete"):
        autopar.load(tmp_path, model, optimizers)
    autopar.save(tmp_path, model, optimizers, "good")
    assert (autopar.load(tmp_path, model, optimizers), len(shard_files(tmp_path))) == ("good", 1)


def test_all_is_synced_before_the_rename_and_the_rename_before_anything_is_removed(tmp_path, monkeypatch):
    model, events = build()[0], []
    autopar.save(tmp_path, model)
    for name, original in dict(fsync=os.fsync, replace=os.replace, unlink=os.unlink).items():

        def noting(first, *rest, name=name, original=original):
            events.append((name, os.fstat(first).st_ino if name == "fsync" else None))
            original(first, *rest)

        monkeypatch.setattr(os, name, noting)
    autopar.save(tmp_path, model)
    (file,) = shard_files(tmp_path)
    rename, removal = events.index(("replace", None)), events.index(("unlink", None))
    synced = [("fsync", path.stat().st_ino) for path in (file, file.parent, tmp_path / MANIFEST, tmp_path)]
    assert set(synced) <= set(events[:rename])
    assert synced[-1] in events[rename:removal]


def _failing(rank, victim, owner, name, error):
    return mock.patch.object(owner, name, side_effect=error) if rank == victim else mock.patch.dict({})


def _failures(rank, world_size, path):
    model, optimizers = _trained(rank)
    autopar.save(path, model, optimizers, "old")
    train(model, optimizers, rank, [1])
    before, random_state = contents(model, optimizers), torch.get_rng_state()

    def save():
        autopar.save(path, model, optimizers, "new")

    def save_in_background():
        autopar.save(path, model, optimizers, "new", wait=False).result()

    def load():
        return autopar.load(path, model, optimizers)

    def export():
        autopar.export(path / "weights", model)

    class Unpicklable(Exception):
        pass

    for call, victim, owner, name in [
        (save, 2, model, "state_dict"),
        (save, 1, saving.SavePlan, "digests"),
        (save, 0, directory, "make_directory"),
        (save, 1, tensorfile, "write"),
        (save, 0, os, "replace"),
        (save_in_background, 2, os, "fsync"),
        (load, 1, loading, "Checkpoint"),
        (load, 2, tensorfile.TensorFile, "read"),
        (load, 1, optimizers[0], "load_state_dict"),
        (export, 0, tensorfile, "write"),
    ]:
        with _failing(rank, victim, owner, name, Unpicklable("boom")), pytest.raises(autopar.CheckpointError) as info:
            call()
        assert all(part in str(info.value) for part in (f"On rank {victim}:", "Traceback", "Unpicklable: boom")), name
        assert_same((contents(model, optimizers), torch.get_rng_state()), (before, random_state), name)

    quota = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with _failing(rank, 1, os, "fsync", quota), pytest.raises(autopar.CheckpointError, match="The disk is full"):
        save()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500 if rank == 2 else limits[0], limits[1]))  # a real refusal
    with pytest.raises(autopar.CheckpointError, match="On rank 2: The disk is full"):
        save()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(autopar.CheckpointError, match=r"On rank 1: extra\['f'\] is a builtins.function"):
        autopar.save(path, model, optimizers, {"f": save if rank == 1 else 0})
    with pytest.raises(autopar.CheckpointError, match=r"(?s)Ranks 0 and 2 .*Only on rank 0: optimizer/0/"):
        autopar.save(path, model, None if rank == 2 else optimizers)
    state = optimizers[0].state[model.scale]
    state["note"] = torch.zeros(2, dtype=torch.int32 if rank == 1 else torch.int64)
    with pytest.raises(autopar.CheckpointError, match=r"Only on rank 1: optimizer/0/scale/note \(2,\) torch.int32"):
        save()
    del state["note"]
    with pytest.raises(autopar.CheckpointError, match=r"(?s)On rank 1: .*file system that they share"):
        autopar.save(path / "elsewhere" if rank == 1 else path, model)

    dist.barrier()
    assert (len(shard_files(path)), list((path / "weights").iterdir())) == (3, [])
    assert load() == "old"
    train(model, optimizers, rank, [1])
    assert_same(contents(model, optimizers), before)

    autopar.save(path / "other", model)
    with pytest.raises(autopar.CheckpointError, match="different checkpoints"):
        autopar.load(path / "other" if rank else path, model)
    if rank == 0:
        flip(shard_files(path)[2], -300)
    dist.barrier()
    with pytest.raises(autopar.CheckpointError, match=r"rank-00002\.safetensors is damaged"):
        load()
    assert_same(contents(model, optimizers), before)


def test_an_error_on_one_rank_in_any_phase_reaches_all_and_training_goes_on(tmp_path):
    ranks.run(3, _failures, tmp_path)


def _only_rank_0(rank, path, others_train):
    model, optimizers = build(dict(zero=3, timeout=60 if others_train else 3))
    if rank == 0:
        autopar.save(path, model, optimizers)
    elif others_train:
        train(model, optimizers, rank, [0])
    else:
        threading.Event().wait(4)


@pytest.mark.parametrize("others_train", [True, False])
def test_saving_on_rank_0_alone_names_the_missing_rank(tmp_path, others_train):
    message = outcomes(2, _only_rank_0, tmp_path / "new", others_train)[0]
    assert "autopar.save" in message and "rank 1" in message.lower()
    assert not (tmp_path / "new").exists()


def _background(rank, world_size, folder):
    model, optimizers = _trained(rank, zero=1)
    expected, extra = contents(model, optimizers), {"seen": [1], "order": torch.zeros(2)}
    gate, write = threading.Event(), tensorfile.write
    with mock.patch.object(tensorfile, "write", lambda *a, **k: gate.wait() and write(*a, **k)):
        pending = autopar.save(folder / "first", model, optimizers, extra, wait=False)
        extra["seen"].append(2)
        extra["order"] += 1
        train(model, optimizers, rank, range(1, 3))
        assert not pending.done()
        gate.set()
    for number in range(3):  # none is waited for
        autopar.save(folder / "latest", model, optimizers, number, wait=False)
    assert autopar.load(folder / "latest", model) == 2
    assert pending.result() is None
    assert_same(autopar.load(folder / "first", model, optimizers), {"seen": [1], "order": torch.zeros(2)})
    assert_same(contents(model, optimizers), expected)


def test_a_background_save_holds_the_state_at_its_call_while_training_goes_on(tmp_path):
    ranks.run(2, _background, tmp_path)


def test_a_failed_background_save_warns_even_if_nobody_asks(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(UserWarning, match="background save .* failed.*is a file"):
        autopar.save(tmp_path / "file", build()[0], wait=False)
        saving.finish_background_saves()
    assert (tmp_path / "file").read_text() == "mine"


def _two_jobs(rank, world_size, path):
    replacement = directory.Replacement(path)
    name = None if rank else replacement.begin()
    dist.barrier()
    if rank:
        with pytest.raises(autopar.CheckpointError, match="Another process is saving"):
            autopar.save(path, build()[0])
    dist.barrier()
    assert rank or (path / name).is_dir()


def test_a_second_job_cannot_save_to_a_path_in_use(tmp_path):
    ranks.run(2, _two_jobs, tmp_path)


def test_saving_removes_nothing_that_it_did_not_write(tmp_path):
    mine = [tmp_path / name for name in ("notes.txt", "shards-old/rank-00000.safetensors", f"shards-{'0' * 16}/a.txt")]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    for _ in range(2):
        autopar.save(tmp_path, build()[0])
    assert [file.read_text() for file in mine] == ["mine"] * 3
