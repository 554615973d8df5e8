"""The places that hold a model's Python state, and the host's random generators."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..torch_compat.modules import buffers_of
from ..torch_compat.tensors import IS_PARAMETER

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()


class StateSource(NamedTuple):
    """The attribute of a module, or the global of its code, through which some state is reached."""

    path: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")


class Slot(NamedTuple):
    """A place in a dict or a list."""

    container: Any
    key: Any

    def get(self) -> Any:
        try:
            return self.container[self.key]
        except LookupError:
            return MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            del self.container[self.key]
        else:
            self.container[self.key] = value


@contextlib.contextmanager
def substituted(values: list[tuple[Slot, Any]]) -> Iterator[None]:
    """Put these values into their slots for a while. A slot that was written meanwhile stays as it was written."""
    before = [slot.get() for slot, _ in values]
    for slot, value in values:
        slot.set(value)
    try:
        yield
    finally:
        for (slot, value), old in zip(reversed(values), reversed(before)):
            if slot.get() is value:
                slot.set(old)


def tensor_slots(modules: Mapping[str, nn.Module]) -> dict[str, Slot]:
    """The modules' buffers and plain tensor attributes, by name."""
    return {
        str(StateSource(path, name)): Slot(container, name)
        for path, module in modules.items()
        for container in (buffers_of(module), vars(module))
        for name, value in container.items()
        if isinstance(value, Tensor)
    }


def lend_attributes(real: Tensor, stand_in: Tensor) -> None:
    """Give a tensor's stand-in the attributes that a script has put on it."""
    for name, value in vars(real).items():
        if name != IS_PARAMETER:
            vars(stand_in).setdefault(name, value)


def has_other_threads() -> bool:
    """Whether the script has a thread beside this one, such as a loader's, that may change state at any time."""
    return any(each is not threading.current_thread() and "autopar" not in each.name for each in threading.enumerate())


class HostRandomness:
    """The state of Python's and NumPy's global random generators, whose draws a trace would freeze."""

    def __init__(self) -> None:
        self._numpy = getattr(sys.modules.get("numpy"), "random", None)
        self._states = self._read()

    def _read(self) -> tuple[Any, Any]:
        return random.getstate(), self._numpy.get_state(legacy=False) if self._numpy else None

    def drawn(self) -> bool:
        (python, numpy), (python_before, numpy_before) = self._read(), self._states
        return python != python_before or _comparable(numpy) != _comparable(numpy_before)

    def restore(self) -> None:
        random.setstate(self._states[0])
        if self._numpy:
            self._numpy.set_state(self._states[1])


def _comparable(state: Any) -> Any:
    """NumPy's state, with bytes in place of its arrays."""
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    return state.tobytes() if hasattr(state, "tobytes") else state
