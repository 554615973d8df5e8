"""A static-graph auto-parallel compiler for PyTorch training."""

from . import comm, ir
from .api import clip_grad_norm_, compile, data_parallel, no_sync, plan, unsharded
from .checking import check
from .checkpoint import Preemption, export, load, save, state_dict
from .errors import (
    CaptureError,
    CheckError,
    CheckpointError,
    Error,
    LaunchError,
    OpaqueWarning,
    PassError,
    RankError,
    ScheduleError,
    StrategyError,
    UninitialisedError,
    UsageError,
    ValidationError,
    ValidationWarning,
    VerificationError,
)
from .passes import register_pass
from .report.planning import explain
from .report.trace import trace
from .strategy import Strategy

__all__ = [
    "CaptureError",
    "CheckError",
    "CheckpointError",
    "Error",
    "LaunchError",
    "OpaqueWarning",
    "PassError",
    "Preemption",
    "RankError",
    "ScheduleError",
    "Strategy",
    "StrategyError",
    "UninitialisedError",
    "UsageError",
    "ValidationError",
    "ValidationWarning",
    "VerificationError",
    "check",
    "clip_grad_norm_",
    "comm",
    "compile",
    "data_parallel",
    "explain",
    "export",
    "ir",
    "load",
    "no_sync",
    "plan",
    "register_pass",
    "save",
    "state_dict",
    "trace",
    "unsharded",
]
