"""The ranks that save or load together. Whatever fails on one of them raises on all."""

from __future__ import annotations

import errno
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..distributed.control.plane import ControlPlane
from ..distributed.signals import refuse_in_signal_handler
from ..errors import CheckpointError, Error, RankError, UsageError
from ..runtime.engine import Engine
from ..runtime.model import find_forward

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_TRACE_CHARACTERS = 6000
_SHOWN_FAILURES = 4


def engine_of(model: nn.Module) -> Engine | None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The path comes first and the model second, but the second is a {type(model).__name__}.")
    forward = find_forward(model)
    if not forward and (inner := next((name for name, part in model.named_modules() if find_forward(part)), None)):
        raise UsageError(f"Only the part {inner!r} of this model is compiled. Pass that part.")
    return forward.engine if forward else None


def require_values(model: nn.Module) -> None:
    """Refuse a model from the meta device that still awaits some of its values."""
    if forward := find_forward(model):
        forward.initialiser.require_values()


def listed(items: list[Any], limit: int = 12) -> str:
    return ", ".join(map(str, items[:limit])) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def report_misfits(path: Path, problems: list[str], strict: bool) -> list[str]:
    """Raise if a `strict` load has met any problem. Otherwise return the warning about them, if there are any."""
    text = "\n".join([f"{path} does not fit what it is loaded into.", *problems])
    if problems and strict:
        raise CheckpointError(f"{text}\nPass strict=False to load what does fit.")
    return [text] if problems else []


@dataclass(frozen=True)
class CheckpointGroup:
    """The ranks that save or load together. A model that is not compiled has a group of one, with no control plane."""

    doing: str  # the public function
    path: Path
    control: ControlPlane | None = None
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(engine: Engine | None, doing: str, path: PathLike) -> CheckpointGroup:
        refuse_in_signal_handler(doing)
        place = Path(path).expanduser().absolute()  # the script may change directory during a background save
        if engine is None:
            return CheckpointGroup(doing, place)
        return CheckpointGroup(
            doing, place, engine.control, engine.comm_context.rank, engine.comm_context.mesh.world_size
        )

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result once all have succeeded."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its JSON result on all."""
        result: T = self.gather(lambda: None if self.rank else work())[0]
        return result

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` on every rank, and return the JSON results of all."""
        result, failure, cause = None, None, None
        try:
            result = work()
        except RankError:
            raise
        except Exception as error:
            cause, failure = error, [self._explain(error), traceback.format_exc()[-_TRACE_CHARACTERS:]]
        except BaseException as error:
            if self.control:
                self.control.fail(error)
            raise
        reports = self.control.all_gather_object(self.doing, [result, failure]) if self.control else [[result, failure]]
        if failures := {rank: failure for rank, (_, failure) in enumerate(reports) if failure}:
            raise CheckpointError(self._summary(failures)) from cause
        return [result for result, _ in reports]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, Error):
            return str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"The disk is full at {self.path}, or a quota is reached ({error.strerror}). What was saved there "
                "before is intact.\nFree some space, or choose another path: the old and the new must both fit."
            )
        return f"{self.doing} failed for {self.path}: {type(error).__name__}: {error}"

    def _summary(self, failures: dict[int, list[str]]) -> str:
        ranks: dict[str, list[int]] = {}
        for rank, (message, _) in failures.items():
            ranks.setdefault(message, []).append(rank)
        if len(failures) == self.size and len(ranks) == 1:
            return next(iter(ranks))  # each rank's own traceback is the error's cause
        parts = [
            f"On rank {listed(alike)}: {message}\n\nRank {alike[0]}'s {failures[alike[0]][1]}"
            for message, alike in list(ranks.items())[:_SHOWN_FAILURES]
        ]
        return "\n".join([*parts, f"The ranks that failed: {listed(list(failures))}."])
