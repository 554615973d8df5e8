"""What operators declare about themselves, and the private ones that autopar calls."""

from __future__ import annotations

from typing import Any

import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

__all__ = [
    "chunk_cat",
    "foreach_copy_",
    "foreach_div_",
    "foreach_mul",
    "foreach_mul_",
    "foreach_norm",
    "library_of",
    "run_and_save_rng_state",
    "run_with_rng_state",
    "schema_of",
    "views_like",
]

#: Cuts each tensor's rows into equal chunks, and lays the chunks of all tensors side by side.
chunk_cat: Any = torch._chunk_cat
#: Views a flat tensor as consecutive tensors of the given ones' shapes.
views_like: Any = torch._utils._unflatten_dense_tensors
foreach_div_ = torch._foreach_div_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def schema_of(target: Any) -> Any:
    """An operator's name, arguments and results as it declares them. None for any other function."""
    return getattr(target, "_schema", None)


def library_of(function: Any) -> str | None:
    """The namespace of an operator, or of a packet of its overloads. None for any other function."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0]
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.HigherOrderOperator)
    return function.namespace if is_operator else None
