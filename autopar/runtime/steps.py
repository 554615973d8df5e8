"""Notices an optimizer's step that an exception has cut short."""

from __future__ import annotations

import inspect
import traceback
from weakref import WeakSet

from torch.optim import Optimizer

from ..errors import UsageError

_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # what runs every step and its hooks


class Steps:
    """The optimizers that have begun a step on one model's parameters, and not ended it."""

    def __init__(self) -> None:
        self.unfinished: WeakSet[Optimizer] = WeakSet()

    def refuse_unfinished(self) -> None:
        """Raise if a step was abandoned. A closure or a hook of a step that is still running is no such case."""
        running = (frame.f_code is _STEP for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if self.unfinished and not any(running):
            raise UsageError(
                "An exception, such as Ctrl-C or a signal handler's sys.exit, ended optimizer.step() halfway, so only "
                "some weights may have been updated. Keep the last checkpoint. To stop at the end of a step, use "
                "autopar.Preemption(model, [signal.SIGINT, signal.SIGTERM])."
            )
