"""The methods that a compiled model has beside `forward`, or in place of its own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .sharded import ShardedTensor


class WithWholeWeights:
    """A method of the model that runs inside a block in which the model is an ordinary one."""

    def __init__(self, method: Callable[..., Any], block: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._method, self._block = method, block
        functools.update_wrapper(self, method, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._block():
            if kwargs.get("state_dict"):  # as `save_pretrained` takes one
                kwargs["state_dict"] = {name: _plain(value) for name, value in kwargs["state_dict"].items()}
            return self._method(*args, **kwargs)


def _plain(value: Any) -> Any:
    whole = value.at_hand() if isinstance(value, ShardedTensor) else None
    return value if whole is None else whole


class OrdinaryCopies:
    """Stands in for the model's `__reduce_ex__`, so that a copy or a pickle of it is an ordinary model."""

    def __init__(self, model: nn.Module, added: dict[str, Any], replaced: dict[str, Any]) -> None:
        """`added` has the attributes that `compile` has set, and `replaced` what the model had under those names."""
        self._model, self._added, self._replaced = model, added, replaced

    def __call__(self, protocol: int) -> Any:
        parts: Any = type(self._model).__reduce_ex__(self._model, protocol)
        if len(parts) < 3 or not isinstance(parts[2], dict):
            return parts
        state = {name: value for name, value in parts[2].items() if name not in self._added}
        return *parts[:2], state | self._replaced, *parts[3:]
