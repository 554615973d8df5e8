"""Learns what an opaque module returns by running it on stand-in data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ir.values import Size, Sizes, evaluate, size_of
from ...torch_compat.tensors import version_of
from ...torch_compat.tracing import outside_tracing
from ..guards.snapshot import Snapshot
from ..precision import computing_in
from ..state import Slot, StateSource, lend_attributes, substituted
from ..structure import Computed, Constant, flatten, is_sealed, leaves, unflatten
from .dry_run import Unpredictable, leaving_no_trace
from .opaque import OpaqueCall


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
        stack.enter_context(substituted(stand_ins))
        args, kwargs = unflatten(inputs, call.arguments, sizes)
        before = flatten((args, kwargs))[1]
        try:
            dry_run = leaving_no_trace(call.path, call.modules, call.skip, real, device)
            with dry_run as changed, torch.no_grad(), computing_in(call.compute_dtype):
                tensors, structure = flatten(call.function(*args, **kwargs))
        except Unpredictable:
            raise
        except Exception as error:
            raise Unpredictable(f"fails on stand-in data ({type(error).__name__})") from error
        after, arguments = flatten((args, kwargs))
        if arguments != before or any(new is not old or version_of(new) for new, old in zip(after, inputs)):
            raise Unpredictable("changes its arguments")
        return tensors, structure, changed
