"""Turns `Strategy.auto(...)` into a strategy: joins the search to the passes, and the ranks to one answer."""

from __future__ import annotations

import logging
from typing import Any

from ..capture import Call, Capture, Captures, Settings
from ..capture.collector import collecting_rarely
from ..cost.calibrate import calibrate
from ..cost.hardware import Hardware
from ..cost.regions import RegionCosts
from ..distributed.control.plane import ControlPlane
from ..errors import Error, StrategyError
from ..strategy.options import AutoStrategy
from . import search
from .choice import Choice
from .planner import CandidatePlanner

log = logging.getLogger("autopar")


@collecting_rarely()
def choose(
    auto: AutoStrategy, settings: Settings, call: Call, capture: Capture, world_size: int, hardware: Hardware
) -> Choice:
    """Search for the best strategy. It is a pure function of its arguments: it needs no process group and no device."""
    costs = RegionCosts(capture.trace.example_sizes, hardware)
    return Choice.of(search(auto, world_size, CandidatePlanner(settings, call, capture, hardware), costs))


def choose_together(
    auto: AutoStrategy, captures: Captures, example: Any, hardware: Hardware | None, control: ControlPlane
) -> tuple[Choice, Hardware]:
    """Choose one strategy for all ranks.

    Collective: the rank with the largest example searches, and all take its answer.
    """
    settings = captures.settings
    hardware = hardware or calibrate(settings.device, control)
    call = Call.of_example(example, settings.parameters, settings.device.type)
    capture, _ = captures.get(call)
    leader, answer = largest_example(call, control), None
    if leader == control.members.rank:
        try:
            choice = choose(auto, settings, call, capture, control.members.size, hardware)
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
