"""Finds the script's hooks on a parameter, and keeps autopar's own in front of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..torch_compat.autograd import node_hooks
from ..torch_compat.tensors import gradient_hooks, hook_tables

_OURS, _ARRIVAL = -1, -2  # torch numbers the script's hooks from zero


def put_first(parameter: Tensor, hook: Callable[[Any], Tensor | None] | None) -> None:
    """Make this autopar's hook on the parameter's gradient, or with None take that hook away."""
    table = gradient_hooks(parameter)
    others = {key: other for key, other in table.items() if key != _OURS}
    table.clear()  # autograd goes by the order of insertion, which `move_to_end` does not change
    table.update(others if hook is None else {_OURS: hook} | others)


def is_hooked(parameter: Tensor) -> bool:
    """Whether the script has a hook that runs before or after the parameter's gradient is accumulated."""
    before, after = hook_tables(parameter)
    return bool(after or (before and before.keys() - {_OURS, _ARRIVAL}))


def accumulator_hooks(parameter: Tensor) -> list[Any]:
    """The live tables of hooks on the node that accumulates a gradient, which lasts while the script holds it."""
    return node_hooks(get_gradient_edge(parameter).node) if parameter.requires_grad else []


def skip_when_unused(parameter: Tensor) -> None:
    """Keep the script's hooks from being called for no gradient: a compiled call has edges to weights that it skips."""
    table = gradient_hooks(parameter)
    for key, hook in table.items():
        counts_calls = getattr(hook, "__module__", "") == "torch.autograd.graph"  # `register_multi_grad_hook`
        if key not in (_OURS, _ARRIVAL) and not isinstance(hook, _WhenUsed) and not counts_calls:
            table[key] = _WhenUsed(hook)
    after = hook_tables(parameter)[1] or {}
    for key, hook in after.items():
        if not isinstance(hook, _WhenAccumulated):
            after[key] = _WhenAccumulated(hook, table.setdefault(_ARRIVAL, _Arrival()))


class _Arrival:
    """A hook that notes whether the latest gradient was one."""

    is_real = True

    def __call__(self, gradient: Tensor | None) -> None:
        self.is_real = gradient is not None


class _WhenAccumulated:
    def __init__(self, hook: Callable[[Tensor], None], arrival: _Arrival) -> None:
        self._hook, self._arrival = hook, arrival

    def __call__(self, parameter: Tensor) -> None:
        return self._hook(parameter) if self._arrival.is_real else None


class _WhenUsed:
    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._hook, self.__name__ = hook, getattr(hook, "__name__", "hook")

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self._hook(gradient)
