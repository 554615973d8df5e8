"""Differentiates a compiled call with `create_graph=True`, by running its forward again eagerly.

A traced backward is no part of autograd's graph, so it has no derivative. The second forward starts from the
first one's random state and buffers, and leaves both as it finds them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..capture import Call, Capture
from ..capture.precision import cast_floats, computing_in
from ..capture.state import substituted
from ..capture.structure import first_positions, flatten, unflatten
from ..capture.tracing.subject import Subject
from ..errors import UsageError
from ..ir import Role
from ..ir.values import Key
from ..torch_compat.tensors import version_of
from .randomness import RandomState


def refuse_second_derivatives(obstacle: str, in_layer: bool = False) -> NoReturn:
    way_out = 'Set Strategy(opaque=[""]).' if in_layer else "Compute that gradient inside the model's forward."
    raise UsageError(f"Backward cannot take create_graph=True here: {obstacle}. {way_out}")


class Replay:
    """What it takes to run one call's forward again. Make it before that forward, and call `finish` after it."""

    def __init__(self, capture: Capture, call: Call, operands: Mapping[Key, Any], expected: bool = False) -> None:
        """`expected` says that a replay is likely, even if no input requires a gradient."""
        self._settings, self._capture, self._call = capture.settings, capture, call
        self._read = [t for key, t in operands.items() if isinstance(t, Tensor) and key not in capture.written]
        # Copies cost time in every step, so they are made only where a gradient penalty is likely.
        self._prepared = expected or any(tensor.requires_grad for tensor in call.tensors)
        self._buffers = {key: operands[key].clone() for key in capture.written} if self._prepared else {}
        self._random = [RandomState(self._settings.device)] if self._prepared and capture.draws else []
        self._versions: list[int] = []

    def finish(self) -> None:
        self._random += [RandomState(self._settings.device) for _ in self._random]
        self._versions = self._current_versions()

    def is_edited(self) -> bool:
        """Whether an input or a buffer was modified in place after forward."""
        return self._current_versions() != self._versions

    def _current_versions(self) -> list[int]:
        return [version_of(tensor) for tensor in self._read if not tensor.is_inference()]

    def _refuse(self, obstacle: str) -> NoReturn:
        refuse_second_derivatives(obstacle, self._settings.is_layer)

    def _obstacle(self) -> str | None:
        capture = self._capture
        if capture.opaque:
            return f"{min(capture.opaque) or 'the model'} runs eagerly, and may not do the same twice"
        if not self._prepared and (capture.written or capture.draws):
            return "forward draws random numbers or writes to a buffer, and none of its inputs requires a gradient"
        if any(key.role is not Role.STATE for key in capture.written):
            return "forward writes to a tensor outside the model"
        if self.is_edited():
            return "an input or a buffer was modified in place after forward"
        if mismatch := capture.mismatch(self._call):
            return f"since forward, {mismatch}"
        return None

    def gradients(
        self,
        weights: Mapping[str, Tensor],
        wanted: Sequence[Key],
        tangents: Sequence[Tensor | None],
        create_graph: bool = True,
    ) -> dict[Key, Tensor | None]:
        """Return the `wanted` gradients, by eager autograd. Forward reads `weights` for the parameters."""
        if obstacle := self._obstacle():
            self._refuse(obstacle)
        call, dtype, subject = self._call, self._settings.compute_dtype, Subject(self._settings, self._call)
        # Views stop the inner backward from running the script's hooks, and from going on behind the inputs.
        inputs = [tensor.view_as(tensor) for tensor in call.tensors]
        args, kwargs = unflatten([inputs[index] for index in first_positions(call.tensors)], call.structure)
        stand_ins = [(slot, w) for name, w in cast_floats(dict(weights), dtype).items() for slot in subject.slots[name]]
        for key, buffer in self._buffers.items():
            copy = buffer.clone()
            stand_ins += [(subject.state[name], copy) for name in subject.names_of(key.name)]
        try:
            with substituted(stand_ins), self._as_before(), computing_in(dtype):
                outputs = flatten(subject.run(*args, **kwargs))[0]
        finally:
            subject.snapshot.restore()
        leaves = {Key(Role.GRADIENT, name): weight for name, weight in weights.items()}
        leaves |= {Key(Role.INPUT_GRADIENT, str(Key(Role.INPUT, str(i)))): tensor for i, tensor in enumerate(inputs)}
        if not leaves.keys() >= set(wanted):
            self._refuse("a buffer, or a tensor outside the model, requires a gradient")
        pairs = [(output, tangent) for output, tangent in zip(outputs, tangents, strict=True) if tangent is not None]
        if not pairs or not wanted:
            return {}
        roots, given = zip(*pairs)
        sources = [leaves[key] for key in wanted]
        found = torch.autograd.grad(roots, sources, given, create_graph=create_graph, allow_unused=True)
        return dict(zip(wanted, found))

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        device = self._settings.device
        now = RandomState(device)
        try:
            for first in self._random[:1]:
                first.restore()
            with self._call.mode.entered(device.type):
                yield
            if RandomState(device) != [now, *self._random][-1]:
                self._refuse("the compiled forward has drawn its random numbers otherwise than eager code")
        finally:
            now.restore()
