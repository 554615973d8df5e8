"""A static-graph auto-parallel compiler for PyTorch training."""

from .errors import (
    CaptureError,
    CheckpointError,
    Error,
    LaunchError,
    OpaqueWarning,
    PassError,
    RankError,
    ScheduleError,
    StrategyError,
    UsageError,
    VerificationError,
)

__all__ = [
    "CaptureError",
    "CheckpointError",
    "Error",
    "LaunchError",
    "OpaqueWarning",
    "PassError",
    "RankError",
    "ScheduleError",
    "StrategyError",
    "UsageError",
    "VerificationError",
]
