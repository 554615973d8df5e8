"""Mixed precision."""

from dataclasses import replace
from typing import Any

from ...ir import Plan
from ..registry import register_pass


@register_pass("cast")
def cast(plan: Plan) -> None:
    """Choose the dtypes in which weights and gradients travel. The parameters themselves stay the exact masters.

    Needs: a trace made with weights in `compute_dtype`, since only a trace shows which dtype each op then takes.
    Leaves: each floating-point parameter's `compute_dtype` and `reduce_dtype`. Buffers are not touched.
    """
    compute: Any = plan.strategy.compute_dtype
    reduce: Any = plan.strategy.reduce_dtype
    for name, parameter in plan.parameters.items():
        if parameter.dtype.is_floating_point:
            plan.parameters[name] = replace(
                parameter, compute_dtype=compute or parameter.dtype, reduce_dtype=reduce or parameter.dtype
            )
