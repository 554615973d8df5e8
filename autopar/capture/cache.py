"""The captures of one model, and the choice between using one and making another."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ..errors import OpaqueWarning
from ..ir.values import Sizes
from .call import Call
from .capture import Capture, capture
from .state import Source
from .subject import Settings

#: The least recently used capture beyond these is dropped.
MAX_CAPTURES = 16
#: After this many captures for one attribute's sake, its module runs eagerly instead; for an argument's, the model.
PATIENCE = 4

log = logging.getLogger("autopar")


class Captures:
    def __init__(self, settings: Settings, symbolic: bool = False) -> None:
        self.settings, self._symbolic = settings, symbolic
        #: Why each capture was made.
        self.reasons: list[str] = []
        self._captures: list[Capture] = []  # most recently used first
        self._changes: Counter[Source] = Counter()
        self._argument_changes = 0
        self._warned: set[str] = set()

    def __iter__(self) -> Iterator[Capture]:
        return iter(self._captures)

    def get(self, call: Call) -> tuple[Capture, Sizes]:
        """A capture that holds for this call, and what its symbols stand for."""
        reshaped: list[Capture] = []
        # An opaque root holds for nearly any call, but serves only those that resemble the one that it was made for.
        for found in sorted(self._captures, key=lambda each: each.symbolic):  # fixed sizes may need less memory
            if found.mismatch(call) is None and (found.output is not None or self._resembles(found, call)):
                if (sizes := found.sizes(call)) is not None:
                    self._captures.remove(found)
                    self._captures.insert(0, found)
                    return found, sizes
                reshaped.append(found)
        made = self._capture(call, reshaped)
        self._captures = [made, *self._captures[: MAX_CAPTURES - 1]]
        for slot, value in made.effects:
            slot.set(value)
        sizes = made.sizes(call)
        assert sizes is not None
        return made, sizes

    def _resembles(self, found: Capture, call: Call) -> bool:
        return list(call.kwargs) == found.keywords and found.training == self.settings.model.training

    def _capture(self, call: Call, reshaped: list[Capture]) -> Capture:
        settings = self.settings
        similar = [found for found in self._captures if (found.mode, found.kinds) == (call.mode, call.kinds)]
        if reshaped:
            reason = max(reshaped, key=lambda found: found.symbolic).shapes.failure(call.shapes)
        elif self._captures:
            nearest = (similar or self._captures)[0]
            reason = nearest.mismatch(call) or "the keywords or the training mode changed"
            if similar and nearest.output is not None:
                changed = {source for change in nearest.changes() for source in change.sources}
                self._changes.update(source for source in changed if source.attribute != "training")
                self._argument_changes += nearest.structure != call.structure and nearest.keywords == list(call.kwargs)
        else:
            reason = "the first call"
        self.reasons.append(str(reason))
        log.info("capture %d: %s", len(self.reasons), reason)

        if self._argument_changes >= PATIENCE:
            settings = replace(settings, restless_arguments=True)
        volatile = [source for source, count in self._changes.items() if count >= PATIENCE]
        symbolic = self._symbolic or bool(reshaped) or any(found.symbolic for found in similar)
        made = capture(settings, call, symbolic, volatile)
        if symbolic and made.opaque and not (similar and made.opaque.keys() <= similar[0].opaque.keys()):
            static = capture(settings, call, False, volatile)  # some code cannot take symbolic sizes
            made = made if made.opaque.keys() == static.opaque.keys() or len(reshaped) >= PATIENCE else static
        return made

    def succeeded(self, found: Capture) -> None:
        """Warn of opaque modules only now: a call that fails eagerly too says nothing about the model."""
        for note in found.trace.notes:
            if note not in self._warned:
                self._warned.add(note)
                warnings.warn(f"{note} Its weights stay sharded, and are gathered all at once.", OpaqueWarning, 5)

    def failed(self, found: Capture) -> None:
        if found.opaque and found in self._captures:
            self._captures.remove(found)
