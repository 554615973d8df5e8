"""Keeps track of the optimizers that step on a model, and notices a step that an exception has cut short."""

from __future__ import annotations

import contextlib
import gc
import inspect
import traceback
import warnings
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import Optimizer

from ..errors import UsageError
from ..torch_compat.dynamo import ignoring_dynamo
from .sharded import ShardedTensor

_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # what runs every step and its hooks
_LARGE = 4096  # elements


class Steps:
    """The optimizers that have begun a step on one model's parameters. Those in `unfinished` have not ended it."""

    def __init__(self) -> None:
        self.unfinished: WeakSet[Optimizer] = WeakSet()
        self._during = contextlib.ExitStack()
        self._inspected: WeakSet[Optimizer] = WeakSet()
        self._numbers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def number(self, optimizer: Optimizer) -> int:
        """Return the optimizer's number, which follows the order of first steps."""
        if optimizer not in self._numbers:
            self._numbers[optimizer] = max(self._numbers.values(), default=0) + 1
        return self._numbers[optimizer]

    def optimizer(self, number: int, parameters: Collection[Tensor]) -> Optimizer:
        """Return the optimizer that has this number on the other ranks, even if it is yet to step on this one."""
        found = [optimizer for optimizer, own in self._numbers.items() if own == number]
        if not found:
            own = set(map(id, parameters))
            idle = (
                each for each in gc.get_objects() if issubclass(type(each), Optimizer) and each not in self._numbers
            )
            found = [
                each
                for each in idle
                if any(id(p) in own for g in vars(each).get("param_groups", ()) for p in g["params"])
            ]
        if len(found) != 1:
            raise UsageError(
                "This rank ran out of batches before its first step, and cannot tell which optimizer the others step. "
                "Give every rank at least one batch."
            )
        return found[0]

    def begin(self, optimizer: Optimizer) -> None:
        """Note that an optimizer starts to update the weights."""
        self.unfinished.add(optimizer)
        self._during.close()
        # These compile their update as one graph, and Dynamo cannot trace a sharded tensor.
        if type(optimizer).__module__.startswith("torchao.") and any(map(_is_sharded, optimizer.param_groups)):
            self._during.enter_context(ignoring_dynamo())

    def end(self, optimizer: Optimizer) -> None:
        self.unfinished.discard(optimizer)
        self._during.close()
        self._warn_of_whole_state(optimizer)

    def _warn_of_whole_state(self, optimizer: Optimizer) -> None:
        """After an optimizer's first step, warn if it keeps a sharded parameter's state whole."""
        if optimizer in self._inspected:
            return
        self._inspected.add(optimizer)
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, ShardedTensor) and parameter.numel() >= _LARGE:
                for name, value in state.items():
                    is_whole = isinstance(value, Tensor) and not isinstance(value, ShardedTensor)
                    if is_whole and 2 * value.numel() >= parameter.numel():
                        warnings.warn(
                            f"{type(optimizer).__name__} keeps its state {name!r} whole on every rank, and gathers "
                            f"weights and gradients to update it. One of torch's optimizers would shard that state.",
                            RuntimeWarning,
                            stacklevel=2,
                        )
                        return

    def refuse_unfinished(self) -> None:
        """Raise if a step was abandoned. A closure or a hook of a step that is still running is no such case."""
        running = (frame.f_code is _STEP for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if self.unfinished and not any(running):
            raise UsageError(
                "An exception, such as Ctrl-C or a signal handler's sys.exit, ended optimizer.step() halfway, so only "
                "some weights may have been updated. Keep the last checkpoint. To stop at the end of a step, use "
                "autopar.Preemption(model, [signal.SIGINT, signal.SIGTERM])."
            )


def _is_sharded(group: dict[str, Any]) -> bool:
    return any(isinstance(parameter, ShardedTensor) for parameter in group["params"])
