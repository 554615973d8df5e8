"""What the operators behind `torch.distributed` do to their arguments. Most of their schemas do not say."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Access(Enum):
    """How an operator uses its tensors, beyond what its schema declares."""

    DECLARED = auto()
    FIRST = auto()  # every rank's first argument is written
    TO_ROOT = auto()  # the same, but only the root passes it
    FROM_ROOT = auto()  # the same, and only the root passes the second
    SEND = auto()
    RECEIVE = auto()
    WAIT = auto()

    @property
    def writes_first(self) -> bool:
        return self in (Access.FIRST, Access.TO_ROOT, Access.FROM_ROOT)


_BY_NAME = {
    "scatter_": Access.FROM_ROOT,
    **dict.fromkeys(("gather_", "gather_into_tensor_"), Access.TO_ROOT),
    **dict.fromkeys(("wait_tensor", "wait_tensors"), Access.WAIT),
    **dict.fromkeys(("send", "isend"), Access.SEND),
    **dict.fromkeys(("recv_", "recv_any_source_", "irecv", "batch_p2p_ops"), Access.RECEIVE),
}


def is_collective(func: Any) -> bool:
    return "c10d" in func.namespace


def access_of(func: Any) -> Access:
    name = func.overloadpacket.__name__
    return _BY_NAME.get(name, Access.FIRST if func.namespace == "c10d" and name.endswith("_") else Access.DECLARED)


def finish(func: Any, result: Any, written: list[Tensor]) -> None:
    """Wait for the operator that returned `result`. On a GPU it is the current stream that waits."""
    if func.namespace != "c10d":
        for tensor in written:
            torch.ops._c10d_functional.wait_tensor(tensor)
    elif (boxed := result[-1] if isinstance(result, tuple) else result) is not None and (
        work := dist.Work.unbox(boxed)
    ):
        work.wait()
