"""Refuses an assignment to an activation's `.data`, which no graph records."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...torch_compat.tracing import is_fake
from ..untraceable import Untraceable, current_line
from .module_tracker import ModuleTracker

_SET_DATA = vars(Tensor.__base__)["data"].__set__


class DataSetters(TorchFunctionMode):
    """Blames the module that assigns. The tracer looks at weights and buffers afterwards, to name them."""

    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__()
        fakes = tracker.marks.fakes
        self._tracker, self._lasting = tracker, {*fakes.weights.values(), *fakes.state.values()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and is_fake(args[0]) and args[0] not in self._lasting:
            culprits = self._tracker.alike(self._tracker.origins.current.path)
            raise Untraceable(culprits, "assigns to a tensor's .data", current_line())
        return func(*args, **kwargs or {})
