import json
import sys

import autopar
from autopar.cli import main
from tests import models, ranks
from tests.checkpoint.support import build, flip, shard_files, train


def _save(rank, world_size, folder):
    model, optimizers = build(dict(zero=3))
    train(model, optimizers, rank, range(1))
    autopar.save(folder / "net", model, optimizers, {"step": 1, "\x1b[2J": rank})
    model = autopar.compile(models.gpt2(), dict(zero=2))
    autopar.save(folder / "gpt2", model)
    autopar.export(folder / "expected", model)


def test_inspect_verify_and_export(tmp_path, capsys, monkeypatch):
    ranks.run(2, _save, tmp_path)

    def run(*words):
        return main(["checkpoint", *map(str, words)]), *capsys.readouterr()

    status, out, _ = run("inspect", tmp_path / "net", "--tensors")
    for part in ("2 (zero=3", "AdamW, state for 7 parameters", "step = 1", "model/embed.weight F32 [7, 5]"):
        assert (status, part in out, "\x1b" in out) == (0, True, False), out
    facts = json.loads(run("inspect", tmp_path / "net", "--json")[1])
    assert (facts["ranks"], facts["bytes"]) == (2, sum(file.stat().st_size for file in shard_files(tmp_path / "net")))

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for words in (("verify", tmp_path / "gpt2"), ("export", tmp_path / "gpt2", tmp_path / "found")):
        status, _, progress = run(*words)
        assert (status, "100%" in progress) == (0, True)
    found, expected = ({f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("found", "expected"))
    assert found == expected and len(found) == 3

    flip(file := shard_files(tmp_path / "gpt2")[1], 20_000)
    for words in (("verify", tmp_path / "gpt2"), ("export", tmp_path / "gpt2", tmp_path / "found")):
        status, _, error = run(*words)
        assert (status, f"{file} is damaged" in error) == (1, True)
    assert {file.name: file.read_bytes() for file in (tmp_path / "found").iterdir()} == expected
    assert run("inspect", tmp_path / "absent")[0] == 1
