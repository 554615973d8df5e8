"""Offload of optimizer state and of weights, as placements."""

from __future__ import annotations

from dataclasses import replace

from ...ir import Plan
from ...strategy.options import offloads_state
from ..registry import register_pass


@register_pass("offload_optimizer_states")
def offload_optimizer_states(plan: Plan) -> None:
    """Keep in host memory each part that a rank updates, with its gradient and its optimizer state.

    Needs: placements. Parameters that are `tied` stay on the device.
    Leaves: `state_on_host`. The device keeps weights in the compute dtype, which are refreshed after each update.
    """
    if not offloads_state(plan.strategy) or not plan.is_cut:
        return
    plan.parameters = {name: replace(p, state_on_host=not p.tied) for name, p in plan.parameters.items()}


@register_pass("offload_parameters")
def offload_parameters(plan: Plan) -> None:
    """Keep no weight on the device between its uses: each gather starts with a copy from the host.

    Needs: `state_on_host`, and the placements of ZeRO-3.
    Leaves: `weight_on_host`.
    """
    if "weights" in plan.strategy.offload:
        plan.parameters = {name: replace(p, weight_on_host=p.state_on_host) for name, p in plan.parameters.items()}
