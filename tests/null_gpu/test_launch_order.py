"""NCCL is asked to order its launches before it first reads its variables."""

import importlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist

from autopar.distributed.transport import launch_order
from tests.null_gpu import log
from tests.null_gpu.training import compiled

pytestmark = pytest.mark.null_gpu

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def start(rank, variables, before_import):
    """Returns whether NCCL orders its launches, and whether autopar warned."""
    del os.environ[VARIABLE]
    os.environ.update(variables)
    if before_import:
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
    if before_import == "a collective":
        dist.all_reduce(torch.ones(1, device="cuda"))
    importlib.reload(launch_order)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(dict(zero=1))
    (ordered,) = {made["ordered"] for made in log.of_kind("communicator", log.events())}
    return ordered, any("came too late" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("variables", "before_import", "ordered", "warned"),
    [
        ({}, None, True, False),
        ({}, "a group", True, False),
        ({}, "a collective", False, True),
        ({VARIABLE: "1"}, "a collective", True, False),
        ({VARIABLE: "0"}, None, False, False),
    ],
)
def test_launches_are_ordered_unless_the_user_or_the_script_decides(gpus, variables, before_import, ordered, warned):
    assert gpus.run(2, start, variables, before_import) == [(ordered, warned)] * 2


def test_a_value_in_nccls_file_is_respected(gpus, tmp_path):
    (path := tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=WARN\n{VARIABLE}=0\n")
    assert gpus.run(2, start, {"NCCL_CONF_FILE": str(path)}, None) == [(False, False)] * 2
