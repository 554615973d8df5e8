"""Turns a model and a call into one ATen graph, and says for which calls that graph holds. Private."""

from .cache import Captures
from .call import Call
from .capture import capture
from .eager.frame import Frame
from .guarded import Capture
from .tracing.subject import Settings

__all__ = ["Call", "Capture", "Captures", "Frame", "Settings", "capture"]
