"""Chooses the capture that a pipeline runs for a call, and fixes the cut."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakSet

import torch

from ..capture import Call, Capture, Captures, Settings
from ..errors import CaptureError, StrategyError, UsageError
from ..ir import Plan
from ..ir.values import Sizes
from ..passes.graph.split import CannotSplit
from .compiler import Compiler


class Stager:
    """Captures a pipeline's calls, split into microbatches where possible, and has the compiler cut the stages."""

    def __init__(self, settings: Settings, compiler: Compiler, symbolic: bool = False) -> None:
        assert compiler.staging
        self.captures, self._compiler = Captures(replace(settings, pipelined=True), symbolic), compiler
        self.split_captures = Captures(replace(settings, pipelined=True, splits=True), symbolic)
        self._asked = compiler.staging.microbatches  # None: split only where that is proven
        self._unsplittable: WeakSet[Capture] = WeakSet()

    @property
    def is_cut(self) -> bool:
        return bool(self._compiler.staging and self._compiler.staging.placement)

    def cut(self, call: Call) -> None:
        """Cut the stages for training, even if the first call only evaluates."""
        with torch.inference_mode(False):
            self._compiler.cut(self._capture(replace(call, mode=call.mode._replace(grad=True)))[0])

    def placement(self) -> Plan:
        return self._compiler.placement()

    def capture(self, call: Call) -> tuple[Capture, Sizes]:
        capture, sizes = self._capture(call)
        if call.mode.grad and any(call.trainable):
            settings = self.captures.settings
            if not capture.trace.trains:
                raise UsageError(
                    "A pipeline runs backward inside the model's call, and this call returns no scalar loss. Pass "
                    "autopar.compile(..., loss_fn=...) to train, or call the model under torch.no_grad() to evaluate."
                )
            if torch.float16 in (
                call.mode.autocast,
                settings.compute_dtype,
                *(p.dtype for p in settings.parameters.values()),
            ):
                raise StrategyError(
                    "A pipeline computes gradients before a GradScaler can scale the loss, so they would underflow "
                    "in float16. Use bfloat16."
                )
            self._compiler.cut(capture)  # the first training call settles the schedule
        self._compiler.admit(capture, sizes)
        return capture, sizes

    def _capture(self, call: Call) -> tuple[Capture, Sizes]:
        staging, ranks = self._compiler.staging, self._compiler.mesh.pipeline
        assert staging
        if call.mode.grad and any(call.trainable) and staging.microbatches != ranks:
            capture, sizes = self.split_captures.get(call)
            if capture.output is not None and capture not in self._unsplittable:
                try:
                    self._compiler.own_order(capture)
                    return capture, sizes
                except CannotSplit:
                    if self._asked:
                        raise
                    self._unsplittable.add(capture)
            elif self._asked:
                raise _opaque_root(capture)
        capture, sizes = self.captures.get(call)
        if capture.output is None:
            raise _opaque_root(capture)
        return capture, sizes


def _opaque_root(capture: Capture) -> CaptureError:
    return CaptureError(
        f"{capture.trace.notes[0]} A pipeline needs a graph to cut into stages. Move that code into a submodule, "
        f"or leave pipeline out."
    )
