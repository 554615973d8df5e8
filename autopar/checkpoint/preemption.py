"""Turns a signal to any rank into a request that all ranks see after the same step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from typing import Self

from torch import nn

from ..distributed.signals import refuse_in_signal_handler
from ..errors import UsageError
from .group import engine_of


class Preemption:
    """Catches `signals`, so that the training loop can save and stop at the end of a step. Every rank makes one.

    As a context manager, it puts the earlier handlers back on leaving.
    """

    def __init__(self, model: nn.Module, signals: Iterable[int] = (signal.SIGTERM,)) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("Only the main thread can catch signals. Make the autopar.Preemption there.")
        engine_of(model)
        self._model, self._caught = model, False
        self._earlier = {number: signal.signal(number, self._catch) for number in dict.fromkeys(signals)}

    def requested(self) -> bool:
        """Whether any rank has caught a signal so far. Every rank calls this, and all get the same answer."""
        refuse_in_signal_handler("Preemption.requested")
        if engine := engine_of(self._model):
            return bool(engine.control.check_equal("Preemption.requested", flags=int(self._caught)).result())
        return self._caught

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, *_: object) -> None:
        self._caught = True
