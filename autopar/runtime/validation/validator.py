"""Decides when a capture is validated, and what follows from a difference."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...capture import Call, Capture
from ...capture.precision import cast_floats
from ...errors import Error, RankError, ValidationError, ValidationWarning
from ...ir import Plan
from ...strategy import Strategy
from ..agreement import Planner
from ..comm_context import CommContext
from ..meeting import Batch
from ..regions import Regions
from ..rendezvous import Rendezvous
from .blame import culprits
from .comparison import Comparison, Judgement
from .deferred import Deferring
from .sketches import unobserved

#: Captures are validated again from these calls of the model on, and from each multiple of the last. All ranks
#: count the same calls, so they lose the time together.
REPEATS = (16, 256, 2048)
#: A capture that has run fewer calls than this since its last validation waits, so that many captures cost little.
MIN_USES = 12
#: How many disturbed runs may try to explain a difference: for a new capture, and where it would end the job.
PATIENCE, LATE_PATIENCE = 3, 16

log = logging.getLogger("autopar")


@dataclass
class _Record:
    """What is known of one capture. Calls are counted from one."""

    first: int  # the call for which it was first validated
    latest: int = 0
    passed: list[int] = field(default_factory=list)
    text: str = ""
    is_used: bool = False
    uses: int = 0  # since the latest validation
    #: The outputs that have had a tangent in a validation, and those to which the script has given one.
    roots: frozenset[int] = frozenset()
    needed: set[int] = field(default_factory=set)

    def __str__(self) -> str:
        if not self.passed:
            return f"Call {self.first}: not validated, as {self.text}."
        calls = ", ".join(map(str, self.passed if len(self.passed) < 6 else [*self.passed[:3], "...", self.passed[-1]]))
        passed = f"Call{'s' * (len(self.passed) > 1)} {calls}: equal to eager code"
        if self.latest == self.passed[-1]:
            return f"{passed}; {self.text}."
        return f"{passed}. Call {self.latest}: not validated, as {self.text}."


class _Finding(NamedTuple):
    """A difference that one rank has found: the modules to run eagerly, or if that would not do, the error to raise."""

    difference: str
    modules: Sequence[str] = ()
    error: str = ""


class Validator:
    """Validates the captures of the module at `path`: the model, or a layer that eager code calls.

    `whole` returns a weight by name. If that is `collective`, all ranks enter `validate` together.
    """

    def __init__(
        self,
        comm_context: CommContext,
        regions: Regions,
        strategy: Strategy,
        planner: Planner,
        path: str,
        whole: Callable[[str], Tensor],
        collective: bool = False,
    ) -> None:
        self._comm_context, self._strategy, self._planner = comm_context, strategy, planner
        self._path, self._weight = path, whole
        self._regions, self._unfused = regions, Regions(functools.partial(planner.lower, fuses=False))
        names = list(planner.captures.settings.parameters)
        self._rendezvous = Rendezvous(names, comm_context.control, self._whole) if collective else None
        self._records: WeakKeyDictionary[Capture, _Record] = WeakKeyDictionary()
        self._history: list[_Record | str] = []
        self.calls = self._repeat = 0  # the present call, and the latest from which validations repeat

    def history(self) -> list[str]:
        """A sentence for each capture that was validated, and for each difference."""
        return list(map(str, self._history))

    def count_call(self) -> None:
        self.calls += 1
        if self.calls in REPEATS or self.calls % REPEATS[-1] == 0:
            self._repeat = self.calls

    def count_use(self, capture: Capture) -> None:
        if record := self._records.get(capture):
            record.is_used, record.uses = True, record.uses + 1

    def note_tangents(self, capture: Capture, outputs: Collection[int]) -> None:
        """Note the outputs to which the script has given a gradient."""
        if record := self._records.get(capture):
            record.needed.update(outputs)

    def is_due(self, capture: Capture) -> bool:
        if not self._strategy.validate or capture.output is None:
            return False
        record = self._records.get(capture)
        if record is None or not (record.is_used or record.passed):  # its only call may have had a bad batch
            return True
        return (record.latest < self._repeat and record.uses >= MIN_USES) or not record.needed <= record.roots

    def validate(self, batch: Batch, plan: Plan) -> bool:
        """Validate a batch's capture if that is due. Returns whether the captures were dropped."""
        return self._settle(self._examine(batch.capture, batch, plan) if self.is_due(batch.capture) else None)

    def validate_shortened(self, capture: Capture, call: Call, positions: int, planner: Planner) -> bool:
        """Validate a capture by another, which `planner` makes and keeps for so many positions of its call."""
        try:
            batch = Batch(call, *planner.capture(call))
            plan = planner.plan(batch.capture, planner.own_order(batch.capture))
        except RankError:
            raise
        except Error:
            self._record(capture, Judgement(f"its first {positions:,} positions make no call", compared=False))
            return self._settle(None)
        return self._settle(self._examine(capture, batch, plan, f"on the first {positions:,} positions, "))

    def _settle(self, finding: _Finding | None) -> bool:
        """Collective, if validations are: act on what any rank has found."""
        findings = [finding] if finding else []
        if self._rendezvous:
            control = self._comm_context.control
            self._rendezvous.go_on(must=True)
            if control.check_equal("a validation", flags=len(findings)).result():
                findings = [_Finding(*each) for each in control.all_gather_object("a validation", finding) if each]
        for each in findings:
            if each.error:
                raise ValidationError(f"{each.error} {self._advice()}")
        if findings:
            self._fall_back(findings[0].difference, sorted({path for each in findings for path in each.modules}))
        return bool(findings)

    def _examine(self, capture: Capture, batch: Batch, plan: Plan, where: str = "") -> _Finding | None:
        """Judge a capture by a batch: its own, or one that stands in for that."""
        record = self._records.get(capture)
        is_late = bool(record and record.is_used)
        judgement = self._compare(batch, plan, record.needed if record else (), LATE_PATIENCE if is_late else PATIENCE)
        judgement = replace(judgement, text=where + judgement.text)
        if judgement.differs and record and is_late:
            return _Finding(judgement.text, error=self._late(judgement, record))
        if judgement.differs and self._path:  # a layer is compiled whole or not at all
            return _Finding(judgement.text, [""])
        if judgement.differs:
            return self._blame(batch, judgement.text)
        self._record(capture, judgement)
        return None

    def _record(self, capture: Capture, judgement: Judgement) -> None:
        if (record := self._records.get(capture)) is None:
            record = self._records[capture] = _Record(self.calls)
            self._history.append(record)
        record.latest, record.uses, record.text = self.calls, 0, judgement.text
        record.passed += [self.calls] * judgement.compared
        record.roots |= judgement.roots | record.needed

    def _compare(self, batch: Batch, plan: Plan, roots: Collection[int], patience: int) -> Judgement:
        # Inductor's kernels draw other random numbers than eager code.
        fuses = self._strategy.backend == "inductor" or batch.capture.fuses
        regions = self._unfused if batch.capture.draws and fuses else self._regions
        chunked = plan.trace.chunked if plan.trace else ()
        deferring = Deferring(chunked, self._planner.run_in_chunks, self._unfused) if chunked else None
        return Comparison(batch, plan, self._fetch, regions, roots, patience).judge(deferring)

    def _late(self, judgement: Judgement, record: _Record) -> str:
        since = record.passed[-1] + 1 if record.passed and record.needed <= record.roots else record.first
        subject = (
            f"the compiled layer {self._path}, which counts its own calls," if self._path else "the compiled model"
        )
        return (
            f"In call {self.calls} on rank {self._comm_context.rank}, {subject} no longer equals the eager "
            f"one: {judgement.text}. Results are in doubt from call {since} on, so resume from an older checkpoint. "
            f"If forward reads state that guards cannot see, such as a clock, a file or an extension's, name its "
            f"module in Strategy(opaque=[...])."
        )

    def _blame(self, batch: Batch, difference: str) -> _Finding:
        planner, (call, capture, _) = self._planner, batch

        def agrees_without(paths: Sequence[str]) -> bool:
            try:
                other = planner.captures.trial(capture, call, paths)
                if other.output is None or (sizes := other.sizes(call)) is None:
                    return False
                plan = planner.plan(other, planner.own_order(other))
            except RankError:
                raise
            except Error:  # such as that of a pass which needs those modules' ops
                log.debug("%s cannot run eagerly", paths, exc_info=True)
                return False
            judgement = self._compare(Batch(call, other, sizes), plan, (), PATIENCE)
            log.debug("with %s run eagerly: %s", paths, judgement.text)
            return judgement.compared and not judgement.differs

        depth, start = self._strategy.pipeline, f"The compiled model does not equal the eager one: {difference}."
        if capture.trace.rows and agrees_without(()):
            return _Finding(difference, error=f"{start} It does if batches stay whole, so set microbatches={depth}.")
        modules = culprits(capture.trace, dict(capture.settings.model.named_modules()), agrees_without)
        if modules == [""] and (depth > 1 or self._strategy.outputs):
            field = "pipeline" if depth > 1 else "outputs"
            return _Finding(difference, error=f"{start} Only running all of it eagerly helps, so leave {field} out.")
        return _Finding(difference, modules)

    def _fall_back(self, difference: str, modules: Sequence[str]) -> None:
        self._planner.captures.distrust(modules)
        more = f" (and {len(modules) - 1} more)" * (len(modules) > 1)
        name = f"{modules[0]}{more}" if modules[0] else self._path or "The whole model"
        self._history.append(f"Call {self.calls}: {difference}. {name} runs eagerly since.")
        warnings.warn(
            f"{name} runs eagerly from now on, because it was compiled wrongly: {difference}. No result was affected. "
            f"{self._advice()}",
            ValidationWarning,
            stacklevel=10,
        )

    def _advice(self) -> str:
        plugins = "If one of your passes changes results on purpose, set validate=False. " * bool(self._strategy.passes)
        return (
            f"{plugins}To report this to autopar's maintainers, send them this message, torch's version "
            f"({torch.__version__}), and the folder that autopar.compile(..., dump=...) writes."
        )

    def _fetch(self, names: Sequence[str]) -> dict[str, Tensor]:
        with unobserved(self._comm_context.device):
            return self._rendezvous.fetch(names) if self._rendezvous and names else self._whole(names)

    def _whole(self, names: Sequence[str]) -> dict[str, Tensor]:
        dtype = self._planner.captures.settings.compute_dtype
        return {name: cast_floats(self._weight(name), dtype) for name in names}
