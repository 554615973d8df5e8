"""Any selection can be read from any grid that the format allows, also from those that no layout writes yet."""

import itertools
import json
import math
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar.checkpoint import sources, tensorfile
from autopar.checkpoint.manifest import MANIFEST


def _write(path, whole, cuts, ranks):
    """Store one tensor as docs/checkpoints.md says."""
    cells = itertools.product(*([slice(*pair) for pair in itertools.pairwise(edges)] for edges in cuts))
    held = [[torch.empty(0)] for _ in range(4)]
    for cell, rank in zip(cells, ranks, strict=True):
        held[1 + rank].append(whole[cell].flatten())
    (shards := path / f"shards-{0:016}").mkdir()
    files = []
    for rank, part in enumerate(map(torch.cat, held)):
        specs = {"w": tensorfile.Spec.of(part)}
        file = shards / f"rank-{rank:05}.safetensors"
        files.append(tensorfile.write(file, specs, tensorfile.chunks_of(part), checksums=True))
    body = {
        "shards": shards.name,
        "files": files,
        "tensors": {"w": {"dtype": "F32", "shape": whole.shape, "rank": 1, "grid": 0}},
        "grids": [{"cuts": cuts, "ranks": ranks}],
        "owners": dict.fromkeys(["random", "extra", "buffers"], (0,) * 4),
    } | dict(weights={}, module_state={}, optimizers=[], configs={}, retied=[], strategy=None)
    crc32 = zlib.crc32(json.dumps(body, separators=(",", ":")).encode())
    (path / MANIFEST).write_text(json.dumps(dict(format="autopar-checkpoint", version=2, crc32=crc32, body=body)))


@settings(max_examples=100)
@given(st.lists(st.integers(1, 6), max_size=3), st.sampled_from([8, 40, 2**20]), st.data())
def test_any_selection_of_any_grid(shape, chunk, data):
    whole = torch.arange(float(math.prod(shape))).view(shape)
    cuts = [sorted({0, size, *data.draw(st.sets(st.integers(0, size), max_size=2))}) for size in shape]
    ranks = [data.draw(st.integers(0, 2)) for _ in range(math.prod(len(edges) - 1 for edges in cuts))]
    selection, expected = (), whole
    for dim, size in enumerate(shape):
        run = st.lists(st.integers(0, size), min_size=2, max_size=2).map(lambda ends: range(*sorted(ends)))
        selection += (data.draw(run | st.sets(st.integers(0, size - 1)).map(sorted)),)
        expected = expected.index_select(dim, torch.tensor(selection[dim], dtype=torch.long))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sources, "CHUNK", chunk):
        _write(Path(folder), whole, cuts, ranks)
        source = sources.Checkpoint(Path(folder))
        transposed = torch.empty(expected.shape[::-1]).permute(tuple(reversed(range(len(shape)))))
        for target in (torch.empty(expected.shape), torch.empty(expected.shape, dtype=torch.float64), transposed):
            source.fill("w", selection, target.fill_(-1))
            assert torch.equal(target.float(), expected)
        assert b"".join(map(bytes, source.chunks("w", selection))) == expected.numpy().tobytes()
        assert torch.equal(source.tensor("w"), whole)
        source.close()


def test_thousands_of_cells_are_read_from_the_disk_once(tmp_path):
    whole = torch.arange(8000.0).view(4, 2000)
    _write(tmp_path, whole, [[0, 4], list(range(2001))], [0, 1] * 1000)
    source, part = sources.Checkpoint(tmp_path), torch.empty(4, 667)
    source.file_of(1), source.file_of(2)
    fill = tensorfile.TensorFile._fill
    with mock.patch.object(tensorfile.TensorFile, "_fill", autospec=True, side_effect=fill) as reads:
        source.fill("w", (range(4), list(range(0, 2000, 3))), part)
    source.close()
    assert torch.equal(part, whole[:, ::3])
    assert reads.call_count == 2
