"""Asks NCCL to launch kernels in the host's order. Only then does it promise that communicators may run at once.

NCCL reads its variables once, at its first use, and a script may use it before `compile`. So importing this sets one.
"""

import contextlib
import os
import re
import warnings
from pathlib import Path

import torch.distributed as dist

from ...torch_compat.distributed import has_nccl_communicators

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def _is_chosen() -> bool:
    """Whether the user has given the variable a value, in the environment or in one of NCCL's files."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(rf"^{_VARIABLE}=", Path(path).read_text(encoding="utf-8", errors="replace"), re.MULTILINE):
                return True
    return bool(os.environ.get(_VARIABLE))


def _ask_for_order() -> bool:
    """Set the variable, unless the user has. Returns whether that comes too late."""
    if not dist.is_nccl_available() or _is_chosen():
        return False
    os.environ[_VARIABLE] = "1"
    return has_nccl_communicators()


_TOO_LATE = _ask_for_order()


def warn_if_unordered() -> None:
    """Warn if NCCL had read its variables before autopar was imported."""
    if _TOO_LATE:
        warnings.warn(
            f"NCCL was in use before autopar was imported, so {_VARIABLE}=1 came too late. Without it NCCL does not "
            f"promise that autopar's communicators can run at once, and a step might hang. Import autopar first, or "
            f"set the variable when you start the job.",
            RuntimeWarning,
            stacklevel=2,
        )
