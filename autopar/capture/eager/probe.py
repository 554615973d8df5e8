"""Learns what an opaque module returns by running it on stand-in data, and leaves no trace of having done so."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ir.values import Size, Sizes, evaluate, size_of
from ...torch_compat.modules import HOOKS
from ...torch_compat.operators import schema_of
from ...torch_compat.tensors import version_of
from ...torch_compat.tracing import OperatorMode, outside_tracing
from ..aliases import address_of
from ..guards.reads import following_code
from ..guards.snapshot import Snapshot
from ..precision import computing_in
from ..state import HostRandomness, Slot, StateSource, has_other_threads, lend_attributes, substituted, tensor_slots
from ..structure import Computed, Constant, flatten, is_sealed, leaves, unflatten
from ..twins import written_tensors
from .opaque import OpaqueCall

_TRACED_HOOKS = ("torch", "transformers", "peft")


class Unpredictable(Exception):
    """Raised when a module's effect cannot be described to the graph around it."""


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
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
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


def probe(
    call: OpaqueCall, operands: Sequence[Tensor], sizes: Sizes, real: Mapping[str, Tensor]
) -> tuple[list[bool], set[StateSource]]:
    """Run an opaque module twice on stand-in data, and fill in `call.result` and `call.result_types`.

    Returns which results are differentiable, and the state that the module changes. The second run has other values and
    other sizes, so it shows which dimensions follow the input's.
    """
    assert call.arguments is not None
    other = {symbol: size + 2 * (position + 1) for position, (symbol, size) in enumerate(sizes.items())}
    shapes = [tuple(map(size_of, tensor.shape)) for tensor in operands]
    dtypes = [tensor.dtype for tensor in operands]
    with outside_tracing():
        first, structure, changed = _run(call, shapes, dtypes, sizes, real, torch.zeros)
        noise = functools.partial(torch.randn, generator=torch.Generator(call.device).manual_seed(0))
        second, other_structure, more = _run(call, shapes, dtypes, other, real, noise)
    constants = [leaf.value for leaf in leaves(structure) if isinstance(leaf, Constant)]
    if structure != other_structure or any(
        is_sealed(value) or type(value) in (bool, int, float) for value in constants
    ):
        raise Unpredictable("returns Python values that may change")

    known: list[Size] = [size for shape in shapes for size in shape if not isinstance(size, int)]
    known += [leaf.size for leaf in leaves(call.arguments) if isinstance(leaf, Computed)]
    known += [left * right for left in set(known) for right in set(known)]

    def explain(one: int, two: int) -> Size:
        for size in [one, *known]:
            if (evaluate(size, sizes), evaluate(size, other)) == (one, two):
                return size
        raise Unpredictable("returns shapes that depend on data")

    if [(t.ndim, t.dtype) for t in first] != [(t.ndim, t.dtype) for t in second]:
        raise Unpredictable("returns types that depend on data")
    call.result = structure
    call.result_types = [(tuple(map(explain, one.shape, two.shape)), one.dtype) for one, two in zip(first, second)]
    # A result that has no gradient here may have one on another branch.
    return [tensor.is_floating_point() or tensor.is_complex() for tensor in first], changed | more


def _run(
    call: OpaqueCall,
    shapes: list[tuple[Size, ...]],
    dtypes: list[torch.dtype],
    sizes: Sizes,
    real: Mapping[str, Tensor],
    fill: Any,
) -> tuple[list[Tensor], Any, set[StateSource]]:
    assert call.arguments is not None
    device = call.device

    def stand_in(shape: tuple[Size, ...], dtype: torch.dtype) -> Tensor:
        make = torch.ones if dtype is torch.bool else fill if dtype.is_floating_point else torch.zeros
        return make([evaluate(size, sizes) for size in shape], dtype=dtype, device=device)

    with contextlib.ExitStack() as stack:
        stack.callback(Snapshot(call.modules, call.skip).restore)
        operands = list(map(stand_in, shapes, dtypes))
        weights, inputs = operands[: len(call.weights.names)], operands[len(call.weights.names) :]
        stand_ins: list[tuple[Slot, Any]] = [
            (slot, nn.Parameter(weight * 0.02)) for slots, weight in zip(call.weights.slots, weights) for slot in slots
        ]
        for slot, weight in stand_ins:
            lend_attributes(slot.get(), weight)
        for name, slot in tensor_slots(call.modules).items():
            tensor = real[name].detach()
            stand_ins.append((slot, torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.clone()))
        for module in call.modules.values():
            for name in HOOKS:
                hooks = vars(module)[name]
                kept = type(hooks)((key, hook) for key, hook in hooks.items() if not is_foreign(hook))
                stand_ins.append((Slot(vars(module), name), kept))
        stack.enter_context(substituted(stand_ins))
        snapshot = Snapshot(call.modules, call.skip)
        stack.callback(snapshot.restore)
        trial = _Trial(snapshot, device)
        stack.callback(trial.undo)
        args, kwargs = unflatten(inputs, call.arguments, sizes)
        before = flatten((args, kwargs))[1]
        try:
            following = following_code(snapshot, call.path, trial.keep_generators)
            with torch.no_grad(), computing_in(call.compute_dtype), trial, following:
                tensors, structure = flatten(call.function(*args, **kwargs))
        except Unpredictable:
            raise
        except Exception as error:
            raise Unpredictable(f"fails on stand-in data ({type(error).__name__})") from error
        after, arguments = flatten((args, kwargs))
        if arguments != before or any(new is not old or version_of(new) for new, old in zip(after, inputs)):
            raise Unpredictable("changes its arguments")
        return tensors, structure, {source for change in snapshot.own_changes() for source in change.sources}
