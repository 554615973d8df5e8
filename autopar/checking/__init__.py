"""`autopar.check`: a step on local CPU ranks, held against one plain process. Private, but for `check`."""

from .blame import Checked, check

__all__ = ["Checked", "check"]
