"""Scripts start under a scheduler's variables, and end cleanly right after the optimizer's step."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar import comm
from tests.cases.scripts import Net
from tests.comm.processes import LOOPBACK, outcomes, started
from tests.models import features
from tests.oracle import assert_close, train, train_plain
from tests.ranks import context, free_port

# The ranks are forked to share one import of torch, but each ends as an interpreter does.
SCRIPT = """
import gc, os, sys, torch, autopar
autopar.plan(torch.nn.Linear(2, 2), {}, torch.ones(3, 2), 2)
gc.freeze()
cases = [({"zero": 2}, False), ({"zero": 2}, True), ({"pipeline": 2}, True)]
for (strategy, destroy), port in zip(cases, sys.argv[1:], strict=True):
    for rank in range(2):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
            model = autopar.compile(model, strategy, loss_fn=lambda output, batch: output.square().mean())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.ones(2, 1024)).backward()
            optimizer.step()
            if destroy:
                torch.distributed.destroy_process_group()
            sys.exit()
    print("statuses", os.wait()[1], os.wait()[1], flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="with CUDA, a process cannot fork after a backward")
def test_a_script_may_end_with_a_refresh_in_flight():
    with started("python", "-c", SCRIPT, free_port(), free_port(), free_port()) as process:
        output = process.communicate(timeout=180)[0]
    assert output.count("statuses 0 0") == 3 and "Traceback" not in output and "terminate" not in output, output


def _outlive(rank):
    torch.manual_seed(0)
    model = autopar.compile(Net(), dict(zero=2))
    train(model, features, rank)
    if rank == 0:
        time.sleep(0.5)
        with torch.no_grad():
            return model(**features(9, 0)).item()


def test_rank_0_can_evaluate_after_the_others_have_left():
    plain = Net()
    plain.load_state_dict(train_plain(Net, features, 2)[1])
    assert_close(outcomes(2, _outlive, limit=60)[0], plain(**features(9, 0)).item())


def _scheduled(rank, variables, strategy):
    os.environ.update(LOOPBACK | {name: value.format(rank=rank) for name, value in variables.items()})
    size = next(name for name, value in variables.items() if value == "2")
    del os.environ[size]
    with pytest.raises(autopar.LaunchError, match=size):
        autopar.compile(Net(), strategy)
    os.environ[size] = "2"
    losses, _ = train_plain(Net, features, 2, steps=1)
    for _ in ("starts the group", "adopts it"):
        torch.manual_seed(rank)
        assert_close(train(autopar.compile(Net(), strategy), features, rank, steps=1), losses[rank])
        assert (dist.get_rank(), dist.get_world_size(), comm.get_local_rank()) == (rank, 2, rank)


OPEN_MPI = dict(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="{rank}", OMPI_COMM_WORLD_LOCAL_RANK="{rank}")
SLURM = dict(SLURM_NTASKS="2", SLURM_PROCID="{rank}", SLURM_LOCALID="{rank}", SLURM_STEP_ID="0")


@pytest.mark.parametrize(("variables", "strategy"), [(OPEN_MPI, dict(zero=3)), (SLURM, dict(pipeline=2))])
def test_compile_finds_its_ranks_from_a_schedulers_variables_or_names_the_missing_one(variables, strategy):
    variables = variables | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    processes = [context.Process(target=_scheduled, args=(rank, variables, strategy)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
