"""Runs an opaque module aside from training, and leaves no trace of having done so."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...torch_compat.modules import HOOKS
from ...torch_compat.operators import schema_of
from ...torch_compat.tracing import OperatorMode
from ..aliases import address_of
from ..guards.reads import following_code
from ..guards.snapshot import Snapshot
from ..state import HostRandomness, Slot, StateSource, has_other_threads, substituted, tensor_slots
from ..twins import written_tensors

_TRACED_HOOKS = ("torch", "transformers", "peft")


class Unpredictable(Exception):
    """Raised when a module's effect cannot be described to the graph around it."""


@contextlib.contextmanager
def leaving_no_trace(
    path: str,
    modules: Mapping[str, nn.Module],
    skip: Collection[StateSource],
    buffers: Mapping[str, Tensor],
    device: torch.device,
) -> Iterator[set[StateSource]]:
    """A block in which the modules have copies of these `buffers`, and none of the user's hooks.

    Afterwards Python state, tensors from outside and generators are as before, and the set that it yields has
    the state which the block had changed.
    """
    stand_ins: list[tuple[Slot, Any]] = []
    for name, slot in tensor_slots(modules).items():
        tensor = buffers[name].detach()
        stand_ins.append((slot, torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.clone()))
    for module in modules.values():
        for name in HOOKS:
            hooks = vars(module)[name]
            kept = type(hooks)((key, hook) for key, hook in hooks.items() if not is_foreign(hook))
            stand_ins.append((Slot(vars(module), name), kept))
    with contextlib.ExitStack() as stack:
        stack.enter_context(substituted(stand_ins))
        snapshot = Snapshot(modules, skip)
        stack.callback(snapshot.restore)
        trial = _Trial(snapshot, device)
        stack.callback(trial.undo)
        changed: set[StateSource] = set()
        with trial, following_code(snapshot, path, trial.keep_generators):
            yield changed
        changed.update(source for change in snapshot.own_changes() for source in change.sources)


class _Trial(OperatorMode):
    """Refuses to communicate, and remembers the generators and the tensors from outside that change, as they were.

    A generator that the module leaves alone is not put back: a loader's thread may have drawn from it meanwhile.
    """

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        super().__init__()
        self._snapshot, self._device = snapshot, device
        self._host = HostRandomness()
        self._forked: contextlib.ExitStack | None = None
        self._before: dict[Tensor, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:  # ranks capture at different times, so nobody would answer
            raise Unpredictable("communicates")
        if func.namespace == "higher_order" and func.name() == "flex_attention":
            # Without its kernel it holds all scores. Any values will do here, so it attends to one key.
            args = (args[0], args[1][..., :1, :], args[2][..., :1, :], *args[3:])
        # A custom op need not say that it draws, and the ops inside it are not seen here.
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self.keep_generators()
        if (schema := schema_of(func)) and schema.is_mutable:
            written = set(map(address_of, written_tensors(func, args, kwargs or {}))) - {None}
            for tensor in self._snapshot.tensors:
                if tensor not in self._before and address_of(tensor) in written:
                    self._before[tensor] = tensor.clone()
        return func(*args, **kwargs or {})

    def keep_generators(self) -> None:
        """Remember torch's generators, before their first use."""
        if self._forked is None:
            self._forked, device = contextlib.ExitStack(), self._device
            devices = [] if device.type == "cpu" else [device]
            self._forked.enter_context(torch.random.fork_rng(devices, device_type=device.type))

    def undo(self) -> None:
        if self._forked:
            self._forked.close()
        if self._snapshot.reaches_host_generators or "random" in self._snapshot.names or not has_other_threads():
            self._host.restore()
        for tensor, before in self._before.items():
            tensor.data.copy_(before)


def is_foreign(hook: Any) -> bool:
    """Whether a hook may exist for its side effects, which a trace would have once and never again."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in _TRACED_HOOKS
