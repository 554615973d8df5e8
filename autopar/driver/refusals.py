"""Refuses the captures that a strategy cannot train as DDP would."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..capture import Capture, Settings
from ..capture.ties import Tie
from ..errors import CaptureError, StrategyError, UsageError
from ..ir import Mesh
from ..ir.aten import owner, written
from ..strategy import Strategy


def refuse_writes_through(ties: Sequence[Tie], capture: Capture) -> None:
    """Refuse a forward that writes to a tensor which shares a weight's memory.

    The graph takes tied tensors for separate ones, so the weight's readers would not see the write in its place.
    """
    targets = [owner(target) for node in capture.trace.graph.nodes for target in written(node)] if ties else []
    names = {target.meta["value"].name for target in targets if target.op == "placeholder"}
    for tie in ties:
        if tie.other in names:
            raise CaptureError(f"{tie}, and forward writes to {tie.other}. Make that edit in the training loop.")


def refuse_undividable(ties: Sequence[Tie], settings: Settings, mesh: Mesh) -> None:
    """Refuse parameters that must stay plain tensors, if several ranks are to work on each batch."""
    if not mesh.divides_model:
        return
    field, group, parts = (
        ("pipeline", "a pipeline", "stages") if mesh.pipeline > 1 else (mesh.team_field, mesh.team_name, "members")
    )
    if ties:
        raise StrategyError(
            f"{ties[0]}, and {group}'s {parts} would each update their own copy. Keep one Parameter, and transpose "
            f"or detach it in forward; or leave {field} out."
        )
    if settings.sparse:
        raise StrategyError(
            f"{min(settings.sparse)} has sparse gradients, which {group} does not reduce. Build it with "
            f"sparse=False, or leave {field} out."
        )


def refuse_opaque_root(capture: Capture, strategy: Strategy) -> None:
    """Refuse a model that runs eagerly as a whole, if the strategy needs its graph."""
    if capture.output is not None:
        return
    if strategy.pipeline > 1:
        need, field = "A pipeline needs a graph to cut into stages", "pipeline"
    elif strategy.tensor > 1:
        need, field = "Without a graph, no layer can be split", "tensor"
    elif strategy.context > 1:
        need, field = "Without a graph, no sequence can be split", "context"
    elif strategy.expert > 1:
        need, field = "Without a graph, no token can be sent to its experts", "expert"
    elif strategy.outputs and capture.mode.grad and any(capture.trainable):
        need, field = "Without a graph, no output can be left out", "outputs"
    elif "activations" in strategy.offload and capture.mode.grad and any(capture.trainable):
        need, field = "Without a graph, no activation can be offloaded", "'activations' of offload"
    else:
        return
    generating = " To generate, enter `with autopar.unsharded(model):` on all ranks." * (not capture.mode.grad)
    raise CaptureError(
        f"{capture.trace.notes[0]} {need}. Move that code into a submodule, or leave {field} out.{generating}"
    )


def refuse_offload(strategy: Strategy, device_type: str) -> None:
    """Refuse to offload from a device that is the host."""
    if strategy.offload and device_type == "cpu":
        raise StrategyError(
            f"offload={list(strategy.offload)} moves tensors from a GPU to host memory, and this model is for a CPU. "
            f"Move it to the GPU or build it on the meta device; to plan, name a GPU as the hardware."
        )


def refuse_unschedulable(capture: Capture, settings: Settings) -> None:
    """Refuse a training call whose backward cannot run inside it."""
    if not capture.trace.trains:
        raise UsageError(
            "A pipeline runs backward inside the model's call, and this call returns no scalar loss. Pass "
            "autopar.compile(..., loss_fn=...) to train, or call the model under torch.no_grad() to evaluate."
        )
    weights = (parameter.dtype for parameter in settings.parameters.values())
    if torch.float16 in (capture.mode.autocast, settings.compute_dtype, *weights):
        raise StrategyError(
            "A pipeline computes gradients before a GradScaler can scale the loss, so they would underflow "
            "in float16. Use bfloat16."
        )
