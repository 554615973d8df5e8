"""Leaves out the outputs that a training call does not return."""

from dataclasses import replace

from ...errors import StrategyError
from ...ir import Plan, Role
from ...ir.aten import remove_dead, set_results
from ...ir.plan import copy_graph
from ...ir.values import Key
from ...strategy.options import suggest
from ..registry import register_pass


@register_pass("prune_outputs")
def prune_outputs(plan: Plan) -> None:
    """With `outputs` or a pipeline, drop what a training call does not return, and all that only it needs.

    Needs: the trace, whose `withheld` outputs have no tangent.
    Leaves: a trace that returns its scalars, the fields named in `outputs`, and its gradients.
    """
    trace = plan.trace
    if trace is None or not (trace.trains or trace.withheld):
        return
    known = sorted({name for names in trace.fields for name in names})
    for name in plan.strategy.outputs:
        if name not in known:
            hint = suggest(name, known) or " With a loss_fn, it returns only that function's result." * (known == ["0"])
            raise StrategyError(f"outputs names {name!r}, but the model returns {known}.{hint}")
    if trace.withheld:
        trace = plan.trace = replace(trace, graph=copy_graph(trace.graph))
        dropped = {Key(Role.OUTPUT, str(index)) for index in trace.withheld}
        set_results(trace.graph, {key: node for key, node in trace.results.items() if key not in dropped})
        remove_dead(trace.graph)
