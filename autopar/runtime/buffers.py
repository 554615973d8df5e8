"""Makes the model's buffers follow rank 0's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..capture.state import Slot
from ..ir import Value
from ..ir.values import Key
from ..torch_compat.tensors import version_of


class Buffers:
    def __init__(self, values: Mapping[str, Value], slots: Mapping[str, Slot], device: torch.device) -> None:
        self._values, self._slots, self._device = values, {name: slots[name] for name in values}, device
        self._synced = self._versions()
        #: Set when code has run that may write a buffer without changing its version.
        self.touched = False

    def _versions(self) -> list[tuple[int, int]]:
        tensors = [slot.get() for slot in self._slots.values()]
        return [(id(t), version_of(t)) for t in tensors if isinstance(t, Tensor) and not t.is_inference()]

    def changed(self) -> bool:
        return bool(self._values) and (self.touched or self._versions() != self._synced)

    def reshaped(self) -> int:
        """A bit for each buffer that now has another type, as a cache may. Those stay each rank's own."""
        return sum(
            1 << index
            for index, (name, value) in enumerate(self._values.items())
            if not isinstance(tensor := self._slots[name].get(), Tensor)
            or (tuple(tensor.shape), tensor.dtype) != (value.shape, value.dtype)
        )

    def sync(self, run: Callable[[dict[Key, Any]], object], reshaped: int) -> None:
        """Broadcast through `run`, which fills the tensors that it is given."""
        tensors = {
            value.key: None if reshaped >> index & 1 else self._slots[name].get()
            for index, (name, value) in enumerate(self._values.items())
        }
        copies = {
            value.key: torch.zeros(value.shape, dtype=value.dtype, device=self._device)
            if (tensor := tensors[value.key]) is None
            else tensor.detach().to(self._device, memory_format=torch.contiguous_format, copy=True)
            for value in self._values.values()
        }
        run(dict(copies))
        for key, tensor in tensors.items():
            if tensor is not None:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(copies[key])  # `.data`, as a graph that awaits its backward may have saved it
        self._synced, self.touched = self._versions(), False
