"""Turns `Strategy.auto(...)` into a strategy: joins the search to the passes, and the ranks to one answer."""

from __future__ import annotations

import logging
from typing import Any

from torch import nn

from ..capture import Call, Captures
from ..capture.collector import collecting_rarely
from ..cost.calibrate import calibrate
from ..cost.hardware import Hardware
from ..distributed.control.plane import ControlPlane
from ..driver.settings import settings_to_plan
from ..errors import Error, StrategyError
from ..strategy.options import AutoStrategy, Strategy
from . import search
from .batches import Batching
from .choice import Choice
from .planner import WholePlanner
from .sketches import Sketcher
from .trials import Trials

log = logging.getLogger("autopar")


def prepare(
    model: nn.Module,
    auto: Strategy,
    example: Any,
    world_size: int,
    hardware: Hardware,
    global_batch: int | None = None,
    loss_fn: Any = None,
) -> tuple[Trials, WholePlanner]:
    """Capture a model for a search whose choice is only planned. It needs no process group and no device."""
    assert isinstance(auto, AutoStrategy)
    settings = settings_to_plan(model, auto, loss_fn, world_size, hardware)
    call = Call.of_example(example, settings.parameters, settings.device.type)
    return _prepare(auto, Captures(settings, run=False), call, Batching.of(call, world_size, global_batch), hardware)


def _prepare(
    auto: AutoStrategy, captures: Captures, call: Call, batching: Batching, hardware: Hardware
) -> tuple[Trials, WholePlanner]:
    sketcher = Sketcher(captures, call, auto, hardware, resizes=batching.total is not None)
    if batching.total and not sketcher.resizes:
        raise StrategyError(
            "To share out a global batch, the model must trace for any number of rows. This one has modules that run "
            "eagerly, or fixes that number (len(x) does, and x.shape[0] does not). Give a rank's batch instead."
        )
    return Trials(auto, batching, sketcher), WholePlanner(captures, call, hardware)


@collecting_rarely()
def choose_together(
    auto: AutoStrategy, captures: Captures, example: Any, hardware: Hardware | None, control: ControlPlane
) -> tuple[Choice, Hardware]:
    """Choose one strategy for all ranks.

    Collective: the rank with the largest example searches, and all take its answer.
    """
    settings = captures.settings
    hardware = hardware or calibrate(settings.device, control)
    call = Call.of_example(example, settings.parameters, settings.device.type)
    captures.get(call)  # so that all ranks raise if it cannot be captured
    leader, answer = largest_example(call, control), None
    if leader == control.members.rank:
        try:
            outcome = search(*_prepare(auto, captures, call, Batching.of(call, control.members.size), hardware))
            choice = Choice.of(outcome, chose_rows=False)
            log.info("chose %r. %s", choice.strategy, choice)
            answer = choice.to_dict()
        except Error as error:
            answer = {"error": str(error)}
    (answer,) = control.all_gather_object("the search", answer, [leader])
    if "error" in answer:
        raise StrategyError(answer["error"])
    return Choice.from_dict(answer), hardware


def largest_example(call: Call, control: ControlPlane) -> int:
    """The first of the ranks whose example has most elements. Collective."""
    sizes: list[int] = control.all_gather_object("compile", sum(tensor.numel() for tensor in call.tensors))
    return sizes.index(max(sizes))
