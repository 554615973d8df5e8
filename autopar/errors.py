"""The errors that autopar raises. Each message gives the cause and the way out."""


class Error(Exception):
    """Base of every autopar error."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "autopar"  # tracebacks then show the name that users import


Error.__module__ = "autopar"


class StrategyError(Error, ValueError):
    """A strategy is invalid, or cannot take effect on this model or these ranks."""


class ScheduleError(StrategyError):
    """A pipeline schedule is invalid or infeasible."""


class CaptureError(Error):
    """The model does something that neither a graph nor an opaque region can reproduce."""


class UsageError(Error):
    """The script did something after which training would no longer equal DDP's."""


class UninitialisedError(UsageError):
    """A model built on the meta device has tensors to which nothing gives a value."""


class PassError(Error):
    """A pass is unknown, cannot be ordered, or failed."""


class VerificationError(Error):
    """A pass left a plan that breaks a rule of the IR."""

    def __init__(self, pass_name: str, node: str, rule: str, detail: str) -> None:
        super().__init__(pass_name, node, rule, detail)
        self.pass_name, self.node, self.rule, self.detail = pass_name, node, rule, detail

    def __str__(self) -> str:
        return f"after pass {self.pass_name!r}, node {self.node!r} breaks the rule {self.rule!r}: {self.detail}"


class RankError(Error):
    """Another rank failed, died, fell silent or did something else than this one."""


class LaunchError(Error):
    """The launcher's environment is incomplete or contradictory."""


class CheckpointError(Error):
    """A checkpoint could not be written or read."""


class OpaqueWarning(UserWarning):
    """Part of the model cannot be traced, and runs eagerly."""


class ValidationWarning(UserWarning):
    """A new capture differs from the eager model. The module at fault runs eagerly, and no result is affected."""


class ValidationError(Error):
    """A capture differs from the eager model, and has been used already or cannot be replaced by eager code."""


class CheckError(Error):
    """A step on local ranks differs from one plain process's. `parameter` is None if only the loss does."""

    def __init__(self, message: str, parameter: str | None, pass_name: str) -> None:
        super().__init__(message, parameter, pass_name)
        self.parameter, self.pass_name = parameter, pass_name

    def __str__(self) -> str:
        return str(self.args[0])
