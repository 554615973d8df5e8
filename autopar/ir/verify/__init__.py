"""Holds a plan to its rules after every pass."""

from __future__ import annotations

from torch import fx

from ...errors import VerificationError
from ..plan import Plan, Progress
from .graph import Broken, check_graph, check_trace
from .pipeline import PipelineCheck
from .program import check_parameters, check_program
from .variants import check_variant


def verify(plan: Plan, pass_name: str = "(none)") -> None:
    """Raise `VerificationError`, charged to `pass_name`, if the plan breaks a rule."""
    Verifier().verify(plan, pass_name)


class Verifier:
    """Verifies a plan after each of a run of passes.

    A rule that has held is not checked again while all that it reads stays the same.
    """

    def __init__(self) -> None:
        self._graphs: dict[fx.Graph, list[object]] = {}
        self._pipeline = PipelineCheck()
        self._pipeline_read: list[object] = []

    def verify(self, plan: Plan, pass_name: str) -> None:
        where, frees = "trace", Progress.FREES in plan.progress
        try:
            for variant, graph in plan.variants.items() if Progress.LOWERED in plan.progress else ():
                where = str(variant)
                check_variant(variant, graph)
            if Progress.REGIONS not in plan.progress:
                if plan.trace:
                    check_trace(plan.trace.graph)
                return
            where = "parameters"
            check_parameters(plan)
            read: list[object] = [plan.staging, tuple(plan.stages), plan.mesh, len(plan.programs)]
            for pp_rank, program in enumerate(plan.programs):
                prefix = f"pipeline rank {pp_rank}, " if len(plan.programs) > 1 else ""
                for name, graph in program.entries().items():
                    where, contents = prefix + name, [frees, *_contents(graph)]
                    if contents != self._graphs.get(graph):
                        check_graph(graph, frees)
                        self._graphs[graph] = contents
                    read += pp_rank, name, self._graphs[graph]
                where = prefix + "program"
                check_program(plan.at(pp_rank) if plan.staging else plan, program)
            where = "pipeline"
            if plan.staging and read != self._pipeline_read:
                for fault in self._pipeline.faults(plan):
                    raise Broken(*fault)
                self._pipeline_read = read
        except Broken as broken:
            raise VerificationError(pass_name, broken.node, broken.rule, f"{broken.detail} (in {where})") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # a pass can put anything anywhere
            raise VerificationError(pass_name, where, "only known ops", f"it is malformed: {error!r}") from error


def _contents(graph: fx.Graph) -> list[object]:
    """All that the rules read of a graph. Arguments, regions, collectives and values are immutable."""
    found: list[object] = []
    for node in graph.nodes:
        # The users count too: one that is erased, or in another graph, is not among these nodes.
        found += node, node.op, node.target, node.args, node.kwargs or None, len(node.users)
        if node.op == "placeholder":
            found += node.meta.get("value"), node.meta.get("collective"), node.meta.get("kept")
    return found
