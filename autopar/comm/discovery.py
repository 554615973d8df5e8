"""Read this process's place in a job from its launcher's environment variables. Nothing here connects or writes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..errors import LaunchError

DEFAULT_PORT = 29500
_LOOPBACK = "127.0.0.1"
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell have step numbers from here on

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Launch:
    """This process's place in a job, as its launcher gives it. A field that the launcher leaves open is None."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    address: str | None = None
    port: int | None = None


def discover(env: Environment, *, schedulers: bool = True) -> Launch | None:
    """Return this process's place, or None if it runs alone. torch's own variables outrank a scheduler's."""
    env = {name: value for name, value in env.items() if value.strip()}
    if "RANK" in env and "WORLD_SIZE" in env:
        launch = _place(env, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        outer = _scheduler(env) if schedulers and not {"MASTER_ADDR", "LOCAL_RANK"} <= env.keys() else None
        if outer and (outer.rank, outer.world_size) == (launch.rank, launch.world_size):
            launch = outer  # the script copied some of the scheduler's variables
    elif schedulers and (outer := _scheduler(env)):
        launch = outer
        for name, value in ("RANK", launch.rank), ("WORLD_SIZE", launch.world_size):
            if _number(env, name) not in (None, value):
                raise LaunchError(f"{name}={env[name]}, but {launch.launcher} says {value}. Unset {name}.")
    elif "RANK" in env or _number(env, "WORLD_SIZE") not in (None, 1) or (_number(env, "LOCAL_RANK") or 0) > 0:
        raise _incomplete(env, "torchrun", "RANK", "WORLD_SIZE")
    else:
        return None
    local_rank, port = _number(env, "LOCAL_RANK"), _number(env, "MASTER_PORT")
    if port is not None and not 0 <= port < 65536:
        raise LaunchError(f"MASTER_PORT={port} is no port. Choose one from 1024 to 65535.")
    return replace(
        launch,
        local_rank=launch.local_rank if local_rank is None else local_rank,
        address=env.get("MASTER_ADDR", launch.address),
        port=launch.port if port is None else port,
    )


def first_host(nodes: str) -> str:
    """Return the first name in a Slurm host list: gpu007 for "gpu[007-009,012],x1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _scheduler(env: Environment) -> Launch | None:
    # mpirun comes before Slurm: inside an allocation, Slurm's task variables describe mpirun's daemons.
    if env.keys() & {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        return _hosted(env, _place(env, "Open MPI", *names))
    if env.keys() & {"PMI_RANK", "PMI_SIZE"} and ("MPI_LOCALRANKID" in env or not _in_slurm_step(env)):
        return _hosted(env, _place(env, "MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"))
    if _in_slurm_step(env):
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        launch = _place(env, "Slurm", "SLURM_PROCID", size, "SLURM_LOCALID")
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
        return replace(launch, address=first_host(nodes) if nodes else None, port=_slurm_port(env))
    return None


def _in_slurm_step(env: Environment) -> bool:
    """Tell srun's tasks from the batch script, which has SLURM_PROCID=0 and SLURM_NTASKS too."""
    if (step := _number(env, "SLURM_STEP_ID")) is not None:
        return 0 <= step < _SLURM_SPECIAL_STEPS
    if env.keys() & {"SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS"} or _number(env, "SLURM_PROCID"):
        return True
    return "SLURM_PROCID" in env and "SLURM_JOB_ID" not in env


def _slurm_port(env: Environment) -> int | None:
    job = _number(env, "SLURM_JOB_ID")
    return None if job is None else 61440 + job % 4096  # jobs that share a node get different ports


def _hosted(env: Environment, launch: Launch) -> Launch:
    """Add rank 0's address, which MPI does not give, from the platform under it: AzureML, SageMaker or Slurm."""
    one_node = launch.address == _LOOPBACK
    if "AZUREML_EXPERIMENT_ID" in env and "DLTS_JOB_ID" not in env:
        if one_node:
            return replace(
                launch, launcher="AzureML", address=env.get("AZ_BATCHAI_MPI_MASTER_NODE", _LOOPBACK), port=54965
            )
        address = env.get("AZ_BATCH_MASTER_NODE", "").partition(":")[0] or None
        return replace(launch, launcher="AzureML", address=address, port=6105)
    if "SM_TRAINING_ENV" in env:
        try:
            address = json.loads(env["SM_TRAINING_ENV"]).get("master_hostname", launch.address)
        except (ValueError, AttributeError):
            address = launch.address  # MASTER_ADDR is then asked for, if it is needed
        return replace(launch, launcher="SageMaker", address=address)
    if "SLURM_JOB_NODELIST" in env:
        address = _LOOPBACK if one_node else first_host(env["SLURM_JOB_NODELIST"])
        return replace(launch, address=address, port=_slurm_port(env))
    return launch


def _place(env: Environment, launcher: str, *names: str) -> Launch:
    """Read the variables for rank, size, local rank and, optionally, local size."""
    rank, size, local_rank, *local_size = (_number(env, name) for name in names)
    if rank is None or size is None:
        raise _incomplete(env, launcher, *names[:2])
    if not 0 <= rank < size:
        raise LaunchError(f"{names[0]}={rank} does not fit {names[1]}={size}: ranks run from 0 to one below the size.")
    return Launch(launcher, rank, size, local_rank, _LOOPBACK if local_size == [size] else None)


def _incomplete(env: Environment, launcher: str, *names: str) -> LaunchError:
    missing = " and ".join(name for name in names if name not in env)
    return LaunchError(
        f"the environment looks like a launch by {launcher}, but lacks {missing}. "
        "Set what is missing, or unset the launcher's other variables to run as one process."
    )


def _number(env: Environment, name: str) -> int | None:
    try:
        return int(env[name]) if name in env else None
    except ValueError:
        raise LaunchError(f"{name}={env[name]!r} must be a whole number.") from None
