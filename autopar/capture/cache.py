"""The captures of one model, and the choice between using one and making another."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..errors import OpaqueWarning, UsageError
from ..ir.values import Sizes
from .call import Call
from .capture import MISCOMPILED, capture
from .guarded import Capture, stale_backward
from .guards.equivalence import equivalent
from .integers import differing_integers
from .lifting import changing_integers, lift
from .state import StateSource, substituted
from .tracing.subject import Settings

#: The least recently used capture beyond these is dropped.
MAX_CAPTURES = 64
#: After this many captures of one model, a warning says why there are so many.
MANY = 16
#: After this many captures for one attribute's sake, its module runs eagerly instead; for an argument's, the model.
PATIENCE = 4

log = logging.getLogger("autopar")


class Captures:
    """The cache of one model's captures, which traces again when none holds for a call.

    Unless its captures will `run`, it leaves undone what the model's first call would initialise.
    """

    def __init__(self, settings: Settings, symbolic: bool = False, run: bool = True) -> None:
        self.settings, self._symbolic, self._run = settings, symbolic, run
        #: Why each capture was made.
        self.reasons: list[str] = []
        self._captures: list[Capture] = []  # most recently used first
        self._why_empty = "the first call"
        self._changes: Counter[StateSource] = Counter()
        self._values: dict[StateSource, list[Any]] = {}  # those that have been counted
        self._argument_changes = self._shape_changes = 0
        self._restless_sizes: set[str] = set()
        self._warned: set[str] = set()
        self._variants: dict[tuple[tuple[str, Any], ...], Captures] = {}

    def variant(self, **changes: Any) -> Captures:
        """Return the cache for the same model under other `Settings`."""
        if (key := tuple(changes.items())) not in self._variants:
            self._variants[key] = Captures(replace(self.settings, **changes), self._symbolic, self._run)
        return self._variants[key]

    def apart(self) -> Captures:
        """Return a second cache with the same settings, whose shapes have no bearing on this one's captures."""
        return self._variants.setdefault((("apart", True),), Captures(self.settings))

    def __iter__(self) -> Iterator[Capture]:
        return iter(self._captures)

    def get(self, call: Call) -> tuple[Capture, Sizes]:
        """A capture that holds for this call, and what its symbols stand for."""
        reshaped, kinds = list[Capture](), call.kinds
        # An opaque root holds for nearly any call, but serves only those that resemble the one that it was made for.
        for found in sorted(self._captures, key=lambda each: each.symbolic):  # fixed sizes may need less memory
            if found.kinds == kinds and (found.output is not None or self._resembles(found, call)):
                if (sizes := found.sizes(call)) is None:
                    reshaped.append(found)
                elif found.mismatch(call) is None:
                    self._captures.remove(found)
                    self._captures.insert(0, found)
                    return found, sizes
        made = self._capture(call, reshaped)
        self._captures = [made, *self._captures[: MAX_CAPTURES - 1]]
        for slot, value in made.effects if self._run else ():
            slot.set(value)
        sizes = made.sizes(call)
        assert sizes is not None
        return made, sizes

    def _resembles(self, found: Capture, call: Call) -> bool:
        return list(call.kwargs) == found.keywords and found.training == self.settings.model.training

    def _capture(self, call: Call, misfits: list[Capture]) -> Capture:
        """Make a capture. `misfits` are those that do not hold for the call's sizes."""
        settings, reshaped = self.settings, [found for found in misfits if found.mismatch(call) is None]
        changing, nearest = changing_integers(call, self._captures), None
        similar = [found for found in self._captures if (found.mode, found.kinds) == (call.mode, call.kinds)]
        if reshaped:
            widest = max(reshaped, key=lambda found: found.symbolic)
            reason = widest.shapes.failure(call.shapes_with(widest.lifted))
        elif self._captures:
            reason = (similar or self._captures)[0].mismatch(call) or "the keywords or the training mode changed"
            if similar and similar[0].output is not None:
                self._count_state(nearest := similar[0])
        else:
            reason = self._why_empty
        self.reasons.append(str(reason))
        log.info("capture %d: %s", len(self.reasons), reason)
        if len(self.reasons) == MANY:
            warnings.warn(
                f"The model is traced for the {MANY}th time, which is slow: {reason}. If shapes are the cause, pad "
                f"batches to a few sizes, or name the code that fixes a size (as len(x) does) in Strategy(opaque=...).",
                RuntimeWarning,
                stacklevel=9,
            )

        self._shape_changes += bool(reshaped)
        if reshaped and self._shape_changes >= MAX_CAPTURES - MANY and not settings.pipelined:
            culprits = {path for found in reshaped for path in found.shapes.culprits(call.shapes_with(found.lifted))}
            self._restless_sizes |= (culprits - self._restless_sizes) or {""}
            settings = replace(settings, restless_sizes=tuple(sorted(self._restless_sizes)))
        if self._argument_changes >= PATIENCE:
            settings = replace(settings, restless_arguments=True)
        volatile = [source for source, count in self._changes.items() if count >= PATIENCE]
        symbolic = self._symbolic or bool(misfits if changing else reshaped) or any(found.symbolic for found in similar)
        settings = replace(settings, lifted=() if changing else None)
        made = capture(settings, call, symbolic, volatile)
        if symbolic and made.opaque and not (similar and made.opaque.keys() <= similar[0].opaque.keys()):
            static = capture(settings, call, False, volatile)  # some code cannot take symbolic sizes
            # A pipeline cannot run the whole model eagerly.
            tired = len(reshaped) >= PATIENCE and not (settings.pipelined and made.output is None)
            made = made if tired or made.opaque.keys() == static.opaque.keys() else static
        symbolic = made.symbolic
        made = lift(made, changing, lambda lifted: capture(replace(settings, lifted=lifted), call, symbolic, volatile))
        if nearest and nearest.keywords == list(call.kwargs) and not nearest.takes(call):
            self._count_arguments(call, nearest, made.lifted == changing)
        return made

    def _count_state(self, nearest: Capture) -> None:
        """Count the state that has changed since a capture. While captures are few, only new values count."""
        values = {source: change.after for change in nearest.changes() for source in change.sources}
        for source, value in values.items():
            if len(self.reasons) < MANY:
                if any(equivalent(value, other) for other in self._values.setdefault(source, [])):
                    continue
                self._values[source].append(value)
            self._changes[source] += source.attribute != "training"

    def _count_arguments(self, call: Call, nearest: Capture, all_lifted: bool) -> None:
        """Count a change of arguments. While captures are few, only new ones count that are not merely symbols."""
        lifted = all_lifted and differing_integers(nearest.structure, call.structure) is not None
        known = any(found.takes(call) for found in self._captures)
        self._argument_changes += len(self.reasons) >= MANY or not (lifted or known)

    def for_backward(self, found: Capture, call: Call) -> Capture:
        """The capture whose backward holds now, for a call whose forward `found` has run.

        A custom backward reads Python state when it runs, and the script may have changed that since forward.
        """
        if not (read := found.changes_in_backward()):
            return found
        # As at a forward, state that keeps changing makes its module run eagerly.
        self._changes.update({source for change in read for source in change.sources})
        if found in self._captures:
            self._captures.remove(found)
        others = [(change.slot, change.before) for change in found.changes() if not change.is_among(read)]
        settings = replace(self.settings, opaque=(*self.settings.opaque, *found.opaque), lifted=found.lifted or None)
        with substituted(others), torch.autocast(settings.device.type, call.mode.autocast, bool(call.mode.autocast)):
            made = capture(settings, call, found.symbolic)
        if not made.has_the_forward_of(found):
            raise UsageError(stale_backward(read[0]))
        made.kinship = found.kinship  # it refers to the opaque calls that have run
        return made

    def distrust(self, paths: Sequence[str]) -> None:
        """Run these modules eagerly from now on, under all settings. The captures so far are dropped."""
        self.change("the last capture failed its validation", distrusted=(*self.settings.distrusted, *paths))

    def change(self, reason: str, **changes: Any) -> None:
        """Change some `Settings`, those of the variants too, and drop the captures so far."""
        self.settings, self._why_empty = replace(self.settings, **changes), reason
        self._captures.clear()
        for variant in self._variants.values():
            variant.change(reason, **changes)

    @staticmethod
    def trial(found: Capture, call: Call, paths: Sequence[str]) -> Capture:
        """A capture like `found`, for whole batches, in which these modules run eagerly too. It is not kept."""
        settings = replace(found.settings, distrusted=(*found.opaque, *paths), splits=False)
        return capture(settings, call, found.symbolic)

    def succeeded(self, found: Capture) -> None:
        """Warn of a capture's opaque modules, once each, after a call has succeeded.

        The warning waits until then because a call that fails eagerly too says nothing about the model.
        """
        for note in found.trace.notes:
            if note not in self._warned and MISCOMPILED not in note:  # validation has warned of that
                self._warned.add(note)
                warnings.warn(f"{note} Its weights stay sharded.", OpaqueWarning, 8)

    def failed(self, found: Capture) -> None:
        if found.opaque and found in self._captures:
            self._captures.remove(found)
