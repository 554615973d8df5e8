"""The releases of torch that autopar is tested on."""

from __future__ import annotations

import functools
import warnings

import torch

OLDEST, NEWEST = (2, 11), (2, 16)


def release() -> tuple[int, int]:
    """The major and minor number of the installed torch."""
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def is_tested() -> bool:
    """Whether the installed torch is one of the tested releases."""
    return OLDEST <= release() <= NEWEST


@functools.cache
def warn_if_untested() -> None:
    """Warn, once in a process, of a release that is not among the tested ones."""
    if not is_tested():
        warnings.warn(
            f"autopar is tested on torch {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is "
            f"{torch.__version__}. Tracing may fail here. Compare a step with the plain model's through "
            f"autopar.check before a long run.",
            RuntimeWarning,
            stacklevel=2,
        )
