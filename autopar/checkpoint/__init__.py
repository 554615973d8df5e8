"""Checkpoints that survive crashes and load under any layout. docs/checkpoints.md specifies the format."""

from .exporting import export
from .loading import load
from .saving import save

__all__ = ["export", "load", "save"]
