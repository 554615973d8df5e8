"""Traces equal layers once.

Every layer's Python code runs, so it reads and writes what it always does. But for one layer alone, the template, do
its calls of torch reach the tracer and autograd. Another layer is equal if it makes the same calls, with the same
constants, on tensors of the same types. It gets a copy of the template's nodes, forward and backward.

Whatever a copy might get wrong raises `Unequal`, and the trace starts again with those layers traced in full.
"""

from .backward import inner_source
from .candidates import Candidates
from .mode import Templates
from .stamps import Unequal

__all__ = ["Candidates", "Templates", "Unequal", "inner_source"]
