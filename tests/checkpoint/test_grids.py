"""Any box can be read from any grid that the format allows, also from those that no layout writes yet."""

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
def test_any_box_of_any_grid(shape, chunk, data):
    whole = torch.arange(float(math.prod(shape))).view(shape)
    cuts = [sorted({0, size, *data.draw(st.sets(st.integers(0, size), max_size=2))}) for size in shape]
    ranks = [data.draw(st.integers(0, 2)) for _ in range(math.prod(len(edges) - 1 for edges in cuts))]
    box = tuple(range(*sorted(data.draw(st.integers(0, size)) for _ in range(2))) for size in shape)
    expected = whole[tuple(slice(indices.start, indices.stop) for indices in box)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sources, "CHUNK", chunk):
        _write(Path(folder), whole, cuts, ranks)
        source = sources.Checkpoint(Path(folder))
        transposed = torch.empty(expected.shape[::-1]).permute(tuple(reversed(range(len(shape)))))
        for target in (torch.empty(expected.shape), torch.empty(expected.shape, dtype=torch.float64), transposed):
            source.fill("w", box, target.fill_(-1))
            assert torch.equal(target.float(), expected)
        assert b"".join(map(bytes, source.chunks("w", box))) == expected.numpy().tobytes()
        assert torch.equal(source.tensor("w"), whole)
        source.close()
