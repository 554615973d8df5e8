"""Pipeline schedules as data: generate, validate, lower, read and write them. Nothing here needs torch."""

from .actions import MAX_FORWARDS, Action, ActionKind, Cell, Overlap, Schedule, loop_placement, v_placement
from .dependencies import dependencies
from .files import MAX_FILE_BYTES, read, write
from .generators import NAMES, canonical_name, forward_only, generate, placement_of
from .lowering import lower
from .validation import validate

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_FORWARDS",
    "NAMES",
    "Action",
    "ActionKind",
    "Cell",
    "Overlap",
    "Schedule",
    "canonical_name",
    "dependencies",
    "forward_only",
    "generate",
    "loop_placement",
    "lower",
    "placement_of",
    "read",
    "v_placement",
    "validate",
    "write",
]
