"""Checkpoints that survive crashes and load under any layout. docs/checkpoints.md specifies the format."""

from .exporting import export
from .gathering import state_dict
from .loading import load
from .preemption import Preemption
from .saving import save

__all__ = ["Preemption", "export", "load", "save", "state_dict"]
