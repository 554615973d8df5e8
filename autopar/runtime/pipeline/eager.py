"""Checks that the modules that run eagerly inside a stage do only what a pipeline can reproduce."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...capture.guards.snapshot import Snapshot
from ...capture.tracing.subject import Subject, within
from ...errors import CaptureError
from ...torch_compat.modules import WEIGHT_CACHES
from ...torch_compat.tensors import version_of
from ..comm_context import CommContext
from ..streams import DeviceStreams


class _Buffer(NamedTuple):
    tensor: Tensor
    before: Tensor
    version: int | None


class EagerModules:
    """A snapshot of the eager modules' state, taken before a step to find what the step changes.

    Such a module runs on one rank for all batches, so state that it changes is not DDP's.
    """

    def __init__(self, model: nn.Module, paths: Collection[str]) -> None:
        named = model.named_modules() if paths else ()
        modules = {path: module for path, module in named if any(within(path, top) for top in paths)}
        self._snapshot = Snapshot(modules, Subject.skip)
        self._buffers = {
            name: _Buffer(buffer, buffer.clone(), _version(buffer))
            for path, module in modules.items()
            for name, buffer in module.named_buffers(path, recurse=False)
        }

    def complaint(self, escaped: bool, comm_context: CommContext) -> str | None:
        """Why the step is refused, if it is.

        The host does not wait for a buffer on the device unless its version has moved. A write that hides from the
        version, as one through `.data` does, is found on the device, and a call soon after raises.
        """
        sources = [min(change.sources) for change in self._snapshot.changes()]
        changed = [str(source) for source in sources if source.attribute not in WEIGHT_CACHES]
        streams = comm_context.streams if isinstance(comm_context.streams, DeviceStreams) else None
        later: dict[str, Tensor] = {}
        for name, (buffer, before, version) in self._buffers.items():
            if (buffer.shape, buffer.dtype, buffer.device) != (before.shape, before.dtype, before.device):
                changed.append(name)
            elif streams and buffer.device == comm_context.device and _version(buffer) == version:
                later[name] = _differs(buffer, before)
            elif _differs(buffer, before):
                changed.append(name)
        if changed or escaped:
            return _refusal(changed[0] if changed else "an attribute")
        if streams and later:
            streams.read_later(torch.stack(list(later.values())), functools.partial(_refuse_any, list(later)))
        return None


def _version(buffer: Tensor) -> int | None:
    return None if buffer.is_inference() else version_of(buffer)


def _differs(one: Tensor, other: Tensor) -> Tensor:
    """Whether any element differs. A NaN that stays is no change."""
    return ((one != other) & ~(one.isnan() & other.isnan())).any()


def _refuse_any(names: Sequence[str], changed: Sequence[bool]) -> None:
    for name in itertools.compress(names, changed):
        raise CaptureError(_refusal(name))


def _refusal(changed: str) -> str:
    return (
        f"Forward changes {changed} in a module that runs eagerly. In a pipeline that module sees every rank's batch, "
        f"so its state would not be DDP's. Return that value from forward, keep it in the training loop, or leave "
        f"pipeline out."
    )
