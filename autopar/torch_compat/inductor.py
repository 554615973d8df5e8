"""Inductor, without Dynamo in front of it. Importing it takes seconds, so each function does that itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx


def has_cpp_compiler() -> bool:
    """Whether Inductor finds a C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        return bool(get_cpp_compiler())
    except InvalidCxxCompiler:
        return False


def compile_with_inductor(module: fx.GraphModule, fakes: Sequence[Any], mode: Any, options: Any) -> Any:
    """Compile for fake operands of this mode. What the code assumes of their sizes joins the mode's guards."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx

    with tracing(TracingContext(mode)):
        return compile_fx(module, fakes, config_patches=options)
