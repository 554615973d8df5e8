"""How a case ended."""

import traceback
import warnings
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import autopar


class Verdict(StrEnum):
    COMPILED = "right"
    EAGER = "right, partly eager"
    REFUSED = "refused"  # with one of autopar's errors
    INVALID = "fails without autopar"
    CRASHED = "crashed"  # with another error
    WRONG = "wrong"


class Result(NamedTuple):
    case: str
    verdict: Verdict
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict in (Verdict.CRASHED, Verdict.WRONG)


def judge(case: str, run: Callable[[bool], Any], compare: Callable[[Any, Any], None]) -> Result:
    """Call `run(compiled)` without autopar and with it. `compare` raises an `AssertionError` if they differ."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            expected = run(False)
        except Exception as error:
            return Result(case, Verdict.INVALID, repr(error)[:200])
        try:
            found = run(True)
        except (autopar.PassError, autopar.VerificationError):  # the compiler's own fault
            return Result(case, Verdict.CRASHED, traceback.format_exc(limit=-4))
        except autopar.Error as error:
            return Result(case, Verdict.REFUSED, str(error)[:300])
        except Exception:
            return Result(case, Verdict.CRASHED, traceback.format_exc(limit=-4))
    try:
        compare(found, expected)
    except AssertionError as error:
        return Result(case, Verdict.WRONG, str(error))
    eager = [str(warning.message) for warning in caught if warning.category is autopar.OpaqueWarning]
    return Result(case, Verdict.EAGER, eager[0]) if eager else Result(case, Verdict.COMPILED)
