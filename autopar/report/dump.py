"""The instrument that writes a plan after each pass."""

from __future__ import annotations

import json
import os
from weakref import WeakKeyDictionary

from torch import fx

from ..cost.step import predict
from ..errors import UsageError
from ..ir import Plan
from ..ir.plan import Progress
from ..ir.text import plan_text, regions_text, variants_text
from ..passes import Pass
from .chrome import trace
from .dot import dot
from .folder import Folder, mark
from .page import PassOutput, page

__all__ = ["Dump", "dumps_to"]


def dumps_to(folder: str | os.PathLike[str] | None, rank: int = 0) -> list[Dump]:
    """The instrument that `dump=` or else `AUTOPAR_DUMP` asks for, if either does."""
    if not isinstance(folder, str | os.PathLike | None) or folder == "":
        raise UsageError(f"dump takes the path of a folder, not {folder!r}.")
    folder = folder or os.environ.get("AUTOPAR_DUMP")
    return [Dump(Folder(folder, rank))] if folder else []


class Dump:
    """Collects the text of each stage, and writes a plan's files when it is complete or a pass has failed."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._stages: list[PassOutput] = []
        self._running = ""
        # The passes that see only the trace run once, and several plans go on from where they end.
        self._beginnings: WeakKeyDictionary[fx.Graph, list[PassOutput]] = WeakKeyDictionary()

    def close(self) -> None:
        """Let the next dump of this process have the folder."""
        self.folder.close()

    def before(self, step: Pass, plan: Plan) -> None:
        if not self._stages:
            known = self._beginnings.get(plan.trace.graph) if plan.trace and Progress.REGIONS in plan.progress else None
            self._stages = list(known or [PassOutput("capture" if plan.trace else "model", plan_text(plan), None)])
        self._running = step.name

    def after(self, step: Pass, plan: Plan, seconds: float) -> None:
        try:
            text = variants_text(plan) + plan_text(plan)
        except Exception as error:  # the verifier, which is next, says more about what the pass did
            text = f"# This plan cannot be printed: {error!r}\n"
        self._stages.append(PassOutput(step.name, text, seconds))

    def finish(self, plan: Plan, error: BaseException | None) -> None:
        stages, self._stages = self._stages, []
        if error is not None:
            where = self.folder.write_plan(_files(stages, f"The pass {self._running!r} failed.\n{error}"))
            error.add_note(f"The plan after each pass, up to this one, is in {where}")
        elif plan.trace and Progress.FREES in plan.progress:
            self.folder.write_plan(_files(stages, plan))
        elif plan.trace:
            self._beginnings[plan.trace.graph] = stages


def _files(stages: list[PassOutput], outcome: Plan | str) -> dict[str, str]:
    """A dump's texts, by file name. `outcome` is the finished plan, or the message of a failure."""
    texts = {f"{number:02}-{stage.name}.txt": stage.text for number, stage in enumerate(stages)}
    texts["timings.txt"] = "".join(f"{s.seconds * 1e3:10.2f} ms  {s.name}\n" for s in stages if s.seconds is not None)
    others = {}
    if isinstance(outcome, str):
        texts["error.txt"], html = f"{outcome}\n", page(stages, outcome)
    else:
        prediction = predict(outcome)
        texts["regions.txt"], html = regions_text(outcome), page(stages, prediction)
        others["graph.dot"] = f"// {mark('graph.dot')}\n{dot(outcome)}"
        others["trace.json"] = json.dumps(
            {"otherData": {"file": f"This is {mark('trace.json')}"}} | trace(prediction.spans)
        )
    others["index.html"] = f"<!-- {mark('index.html')} -->\n{html}"
    return {name: f"# {mark(name)}\n{text}" for name, text in texts.items()} | others
