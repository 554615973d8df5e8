import runpy
from pathlib import Path

import pytest

from tests import ranks
from tests.comm.processes import started

EXAMPLE = Path(__file__).parents[2] / "examples" / "resume.py"


def _uninterrupted(rank, world_size, folder):
    runpy.run_path(str(EXAMPLE))["train"](folder)


@pytest.mark.slow
def test_torchrun_resumes_after_a_killed_rank_and_ends_with_the_uninterrupted_weights(tmp_path):
    options = ["--local-addr=127.0.0.1", f"--master-port={ranks.free_port()}", "--nproc-per-node=2", "--max-restarts=1"]
    command = ["python", "-m", "torch.distributed.run", *options, EXAMPLE]
    with started(*command, tmp_path / "killed", "--kill-at=13") as launcher:
        output = launcher.communicate(timeout=180)[0]
    assert (launcher.returncode, output.count("resumed after step 10")) == (0, 1), output
    ranks.run(2, _uninterrupted, tmp_path / "whole")
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
