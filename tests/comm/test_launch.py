"""Ranks find each other under each launcher. Only torchrun and Open MPI really run; the rest is parsing."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar import comm
from autopar.comm.discovery import Launch, discover, first_host
from tests.comm.processes import started
from tests.ranks import context, free_port


def parse(text):
    return dict(word.split("=", 1) for word in text.split())


MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "
BATCH = "SLURM_JOB_ID=4097 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=n[01-04] "
STEP = BATCH + "SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NODELIST=n[03-04] "
AZURE = MPI + "AZUREML_EXPERIMENT_ID=e AZ_BATCH_MASTER_NODE=head:6000 AZ_BATCHAI_MPI_MASTER_NODE=solo "


@pytest.mark.parametrize(
    "variables, expected",
    [
        ("", None),
        ("MASTER_ADDR=a LOCAL_RANK=-1 RANK=", None),
        (BATCH, None),
        (BATCH + "SLURM_STEP_ID=4294967290", None),
        (STEP, Launch("Slurm", 5, 8, 1, "n03", 61441)),
        (STEP + "SLURM_STEP_NUM_TASKS=6 PMI_RANK=5 PMI_SIZE=6", Launch("Slurm", 5, 6, 1, "n03", 61441)),
        (STEP + "MASTER_ADDR=mine MASTER_PORT=7 WORLD_SIZE=8", Launch("Slurm", 5, 8, 1, "mine", 7)),
        (STEP + "RANK=5 WORLD_SIZE=8", Launch("Slurm", 5, 8, 1, "n03", 61441)),
        (STEP + "RANK=9 WORLD_SIZE=16 LOCAL_RANK=2 MASTER_ADDR=a MASTER_PORT=7", Launch("torchrun", 9, 16, 2, "a", 7)),
        (MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=8", Launch("Open MPI", 5, 8, 1, "127.0.0.1")),
        (MPI + "MASTER_ADDR=mine", Launch("Open MPI", 5, 8, 1, "mine")),
        (MPI + STEP + "SLURM_PROCID=1", Launch("Open MPI", 5, 8, 1, "n01", 61441)),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", Launch("MPICH", 1, 2, 1, "127.0.0.1")),
        (AZURE, Launch("AzureML", 5, 8, 1, "head", 6105)),
        (AZURE + "OMPI_COMM_WORLD_LOCAL_SIZE=8", Launch("AzureML", 5, 8, 1, "solo", 54965)),
        (AZURE + "DLTS_JOB_ID=1", Launch("Open MPI", 5, 8, 1)),
        (MPI + 'SM_TRAINING_ENV={"master_hostname":"algo-1"}', Launch("SageMaker", 5, 8, 1, "algo-1")),
    ],
)
def test_each_launchers_variables_give_the_right_place(variables, expected):
    assert discover(parse(variables)) == expected


@pytest.mark.parametrize(
    "nodes, host", [("gpu[007-009,012],x1", "gpu007"), ("a,b[1-2]", "a"), ("r[1,3]n[08-09].lan", "r1n08.lan")]
)
def test_the_first_slurm_host_is_the_master(nodes, host):
    assert first_host(nodes) == host


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", parse(variables))


@pytest.mark.parametrize(
    "variables, message",
    [
        ("RANK=1", "lacks WORLD_SIZE"),
        ("WORLD_SIZE=2", "lacks RANK"),
        ("LOCAL_RANK=1", "lacks RANK and WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is missing"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 does not fit WORLD_SIZE=2"),
        ("RANK=one WORLD_SIZE=2", "RANK='one' must be a whole number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "MASTER_PORT=70000 is no port"),
        ("OMPI_COMM_WORLD_RANK=0", "Open MPI, but lacks OMPI_COMM_WORLD_SIZE"),
        (MPI, "Open MPI started 8 ranks, but MASTER_ADDR is missing"),
        (MPI + "RANK=0", "RANK=0, but Open MPI says 5"),
        ("SLURM_JOB_ID=1 SLURM_PROCID=1", "Slurm, but lacks SLURM_NTASKS"),
    ],
)
def test_a_partial_environment_names_what_is_wrong(environment, variables, message):
    environment(variables)
    with pytest.raises(autopar.LaunchError, match=message):
        comm.init_distributed()


def test_each_rank_picks_a_gpu_that_it_sees(environment, monkeypatch):
    def device(visible):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: visible > 0)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
        return str(comm.local_device())

    environment(STEP + "SLURM_LOCALID=3")
    assert [device(0), device(1), device(4)] == ["cpu", "cuda:0", "cuda:3"]
    with pytest.raises(autopar.LaunchError, match="local rank 3 has no GPU: this process sees 2"):
        device(2)


def join(variables, pipe):
    os.environ.update(parse(variables), GLOO_SOCKET_IFNAME="lo")
    comm.init_distributed(dist_backend="gloo", timeout=60)
    group, total = dist.group.WORLD, torch.ones(1)
    comm.init_distributed()
    comm.all_reduce(total)
    names = ("RANK", "LOCAL_RANK", "MASTER_PORT", "NCCL_SOCKET_IFNAME")
    pipe.send((dist.group.WORLD is group, total.item(), *map(os.environ.get, names)))


def joined(*environments):
    pipes = [context.Pipe() for _ in environments]
    processes = [context.Process(target=join, args=(text, pipe[1])) for text, pipe in zip(environments, pipes)]
    try:
        for process in processes:
            process.start()
        return [ours.poll(60) and ours.recv() for ours, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def test_a_lone_process_needs_no_launcher_and_leaves_the_environment_alone():
    assert joined("") == [(True, 1, None, None, None, None)]


def test_discovered_ranks_meet_and_the_users_settings_stay():
    port = str(free_port())
    common = f"{AZURE} OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} OMPI_COMM_WORLD_RANK="
    assert joined(common + "0 NCCL_SOCKET_IFNAME=ib0 LOCAL_RANK=0", common + "1") == [
        (True, 2, "0", "0", port, "ib0"),
        (True, 2, "1", "1", port, "^docker0,lo"),
    ]


SCRIPT = """
import os, pathlib, signal, sys
from concurrent.futures import Future
import torch
from autopar import comm
from autopar.distributed.control.plane import ControlPlane

comm.init_distributed(device="cpu")
rank, total, control = comm.get_rank(), torch.ones(1), ControlPlane(60)
comm.all_reduce(total)
crashed = pathlib.Path(__file__).with_name("crashed")
if "crash" in sys.argv and rank == 1 and not crashed.exists():
    crashed.touch()
    os.kill(os.getpid(), signal.SIGKILL)
os.write(1, f"sum {total.item()} of {control.all_gather_object('ranks', rank)} in {os.getpid()}\\n".encode())
if "hang" in sys.argv:
    control.wait(Future(), "reduction")
if rank == 0:
    comm.destroy_process_group()
"""


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    return path


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpirun_starts_ranks_that_exit_cleanly(script):
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    with started("mpirun", *options, "python", script, MASTER_PORT=str(free_port())) as launcher:
        output = launcher.communicate(timeout=120)[0]
    assert (launcher.returncode, output.count("sum 2.0 of [0, 1]")) == (0, 2), output


def torchrun(*options):
    return started("python", "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options)


@pytest.mark.slow
def test_two_torchrun_nodes_meet_again_after_a_rank_is_killed(script):
    options = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    with torchrun(*options, script, "crash") as first, torchrun(*options, script, "crash") as second:
        output = first.communicate(timeout=120)[0] + second.communicate(timeout=30)[0]
    assert script.with_name("crashed").exists()
    assert (first.returncode, second.returncode, output.count("sum 2.0 of [0, 1]")) == (0, 0, 2), output


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_behind(script):
    with torchrun("--nproc-per-node=2", f"--master-port={free_port()}", script, "hang") as launcher:
        lines = (line for line in launcher.stdout if line.startswith("sum"))
        workers = [int(next(lines).split()[-1]) for _ in range(2)]
        launcher.send_signal(signal.SIGINT)
        output = launcher.communicate(timeout=20)[0]  # torchrun would resort to SIGKILL after 30 s
    assert "KeyboardInterrupt" in output
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
