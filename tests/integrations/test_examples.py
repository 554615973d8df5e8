"""Each of `examples/integrations` runs on two ranks, and learns."""

import contextlib
import io
import os
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest

import autopar
from tests import ranks

FOLDER = Path(__file__).parents[2] / "examples" / "integrations"
NEEDS = {"with_trl": "trl", "with_lightning": "lightning", "with_fabric": "lightning", "qlora": "bitsandbytes"}


def _run(rank, world_size, name, folder):
    os.environ.update(TORCHELASTIC_RUN_ID="test", LOCAL_WORLD_SIZE="2", GROUP_RANK="0", OMP_NUM_THREADS="1")
    warnings.simplefilter("error", autopar.OpaqueWarning)
    os.chdir(folder)
    sys.path.insert(0, str(FOLDER))
    with contextlib.redirect_stdout(io.StringIO()) as said:
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    return said.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "tiny"))
def test_an_example_learns(name, tmp_path):
    pytest.importorskip(NEEDS.get(name, "transformers"))
    said = ranks.run(2, _run, name, tmp_path)[0]
    first, last = map(float, re.search(r"loss ([\d.]+) at first, ([\d.]+) at last", said).groups())
    assert last < first - 0.1
