"""What operators declare about themselves, and the private ones that autopar calls."""

from __future__ import annotations

from typing import Any

import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

__all__ = ["foreach_copy_", "foreach_mul_", "foreach_norm", "run_and_save_rng_state", "run_with_rng_state", "schema_of"]

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def schema_of(target: Any) -> Any:
    """An operator's name, arguments and results as it declares them. None for any other function."""
    return getattr(target, "_schema", None)
