"""The compiler's passes, their registry and the manager that runs them. Private, but for `register_pass`."""

from . import buckets, cast, collectives, hierarchy, memory, overlap, recompute, regions, sharding  # noqa: F401
from .manager import Instrument, hold_to_placement, run_passes
from .pipeline import cut, order, split  # noqa: F401
from .registry import Pass, pipeline_for, register_pass

__all__ = ["Instrument", "Pass", "hold_to_placement", "pipeline_for", "register_pass", "run_passes"]
