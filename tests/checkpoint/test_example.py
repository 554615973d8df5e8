import runpy
import signal
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests import ranks
from tests.comm.processes import started

EXAMPLE = Path(__file__).parents[2] / "examples" / "resume.py"


def _uninterrupted(rank, world_size, folder):
    runpy.run_path(str(EXAMPLE))["train"](folder)


def _preempted(rank, world_size, folder):
    if rank == 1:
        register_optimizer_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    _uninterrupted(rank, world_size, folder)


def test_sigterm_to_one_rank_stops_all_and_the_next_run_ends_with_the_uninterrupted_weights(tmp_path):
    ranks.run(2, _preempted, tmp_path / "stopped")
    assert [path.name for path in (tmp_path / "stopped").iterdir()] == ["checkpoint"]
    for name in ("stopped", "whole"):
        ranks.run(2, _uninterrupted, tmp_path / name)
    assert (tmp_path / "stopped/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.slow
def test_torchrun_resumes_after_a_killed_rank_and_ends_with_the_uninterrupted_weights(tmp_path):
    options = ["--local-addr=127.0.0.1", f"--master-port={ranks.free_port()}", "--nproc-per-node=2", "--max-restarts=1"]
    command = ["python", "-m", "torch.distributed.run", *options, EXAMPLE]
    with started(*command, tmp_path / "killed", "--kill-at=13") as launcher:
        output = launcher.communicate(timeout=180)[0]
    assert (launcher.returncode, output.count("resumed after step 10")) == (0, 1), output
    ranks.run(2, _uninterrupted, tmp_path / "whole")
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
