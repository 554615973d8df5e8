"""The rules that a pipeline's programs owe to each other: all work is done, transfers match, and nothing deadlocks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from torch import fx

from .. import ops
from ..aten import results_of
from ..bundles import OWN_OUTPUTS, SUMS, BodyCall, Bundle, Phase, join_signature, split_signature
from ..ops import COMPUTE, Kind, Purpose, collective_of, value_of
from ..pipeline import Staging, body_name
from ..placement import Axis
from ..plan import Plan
from ..rewrite import calls, placeholders
from ..values import Role

#: Where a rule is broken, the rule, and how.
Faults = Iterator[tuple[Any, str, str]]


class PipelineCheck:
    """Finds the faults in a pipeline's programs.

    It remembers what it has proved: most passes that change a graph leave its calls and its meetings as they were.
    """

    def __init__(self) -> None:
        self._premises: object = None
        self._signed: set[BodyCall] = set()  # the calls known to be well typed
        self._ordered: list[list[_Row]] = []

    def faults(self, plan: Plan) -> Faults:
        staging = plan.staging
        assert staging
        if (premises := (staging, plan.trains)) != self._premises:
            self._premises = premises
            self._signed.clear()
        for index, pp_rank in enumerate(staging.placement if plan.stages else ()):
            yield from _bodies(plan, index, plan.programs[pp_rank].bodies)
        if any(program.forward for program in plan.programs):
            for pp_rank, program in enumerate(plan.programs):
                graph = program.forward or fx.Graph()
                yield from _calls(plan, staging, pp_rank, graph, self._signed)
                yield from _ends(plan, staging, pp_rank, graph)
        everyone = tuple(range(len(plan.programs)))
        for graphs in zip(*((program.forward, program.backward) for program in plan.programs)):
            rows = [list(_meetings(graph, everyone)) if graph else [] for graph in graphs]
            if rows not in self._ordered:
                faults = list(_ordering(rows))
                self._ordered += [] if faults else [rows]
                yield from faults


def _bodies(plan: Plan, index: int, bodies: dict[str, fx.Graph]) -> Faults:
    """Check that each body reads only the activations that it is handed, and returns all that others expect of it."""
    stage = plan.stages[index]
    before = plan.stages[index - 1].forward_sends if index else ()
    after = plan.stages[index + 1].backward_sends if index + 1 < len(plan.stages) else ()
    contracts = {
        Phase.FORWARD: (before, stage.forward_sends + stage.saved + stage.outputs),
        Phase.BACKWARD: (after + stage.saved, stage.backward_sends),
        Phase.INPUT_GRAD: (after + stage.saved, stage.backward_sends + stage.deferred),
        Phase.WEIGHT_GRAD: (stage.deferred, ()),
    }
    for phase, (handed, owed) in contracts.items():
        if graph := bodies.get(name := body_name(index, phase)):
            results, known = results_of(graph), set(handed)
            for node in placeholders(graph, Role.ACTIVATION).values():
                if value_of(node) not in known:
                    yield node, "operands agree", f"nothing hands {value_of(node).key} to {name} as it reads it"
            for node in calls(graph, ops.start):  # a rank joins these even if its microbatch is empty
                collective = collective_of(node)
                is_own = collective.purpose is Purpose.WEIGHT or collective.stashes or collective.redistribution
                if not is_own or any(step.axis is Axis.PIPELINE for step in collective.steps):
                    yield node, "only known ops", f"{name} may only gather weights; other transfers are the schedule's"
            for value in owed:
                if value.key not in results or value_of(results[value.key]) != value:
                    yield "output", "results are delivered", f"{name} does not return {value.key} as it is expected"
            if phase in (Phase.BACKWARD, Phase.WEIGHT_GRAD):
                for missing in set(stage.gradients) - {key.name for key in results if key.role is Role.GRADIENT}:
                    yield "output", "each gradient is delivered", f"{name} does not add to the gradient of {missing}"


def _calls(plan: Plan, staging: Staging, pp_rank: int, graph: fx.Graph, signed: set[BodyCall]) -> Faults:
    """Check that every microbatch passes once through each of this pipeline rank's stages, with its own bundles."""
    own, bodies, trains = staging.stages_at(pp_rank), plan.programs[pp_rank].bodies, plan.trains
    handed = {
        name: {key for key, node in placeholders(body, Role.WEIGHT).items() if node.meta.get("kept")}
        for name, body in bodies.items()
    }
    done: Counter[tuple[int, Phase, int]] = Counter()
    packed = {node: {value.key for value in node.args[0].operands} for node in calls(graph, ops.pack)}  # type: ignore[union-attr]
    closed: set[int] = set()  # the stages whose gradients have been taken
    for node in graph.nodes:
        subject: Any = node.args[0] if node.args else None
        if node.target is ops.run:
            yield node, "only known ops", "a schedule calls bodies; regions belong in one of those"
        elif node.target is ops.unpack:
            taken = {value.name for value in subject.results}
            closed.update(stage for stage in own if not taken.isdisjoint(staging.weights_of(stage)))
        elif node.target is ops.call:
            cell, name = (subject.stage, subject.phase, subject.microbatch), body_name(subject.stage, subject.phase)
            done[cell] += 1
            if subject not in signed and subject != BodyCall.of(*cell, staging.placement, trains):
                yield node, "operands agree", f"{subject} is not given its own bundles"
            signed.add(subject)
            if name not in bodies or not handed[name] <= packed[ops.operands_of(node)[1].args[0]]:
                yield node, "operands agree", f"{subject} lacks its body or its weights"
            if subject.phase is not Phase.FORWARD and subject.stage in closed:
                yield node, "results are delivered", f"{subject} runs after its results were taken"
            for result in node.users:
                if len([user for user in result.users if user.target is not ops.free]) != 1:
                    yield node, "transfers match", f"{value_of(result).key} must be read or sent exactly once"
    valid = {(1, 1, 0, 0), (1, 0, 1, 1)} if trains else {(1, 0, 0, 0)}
    for stage in own:
        for microbatch in range(plan.microbatches):
            if tuple(done[stage, phase, microbatch] for phase in Phase) not in valid:
                yield f"stage{stage}", "each microbatch runs once", f"microbatch {microbatch} is missing or repeated"


def _ends(plan: Plan, staging: Staging, pp_rank: int, graph: fx.Graph) -> Faults:
    """Check what a schedule begins and ends with, and that this pipeline rank is the end of each message it posts."""
    expected = {
        ops.split: split_signature(plan.microbatches),
        ops.join: join_signature(staging.stages_at(pp_rank), plan.microbatches),
    }
    for op, signature in expected.items():
        if [node.args[0] for node in calls(graph, op)] != [signature]:
            yield op.__name__, "results are delivered", f"pipeline rank {pp_rank} must run it once, on all microbatches"
    if sum(node.args[0].results == (SUMS,) for node in calls(graph, ops.pack)) != plan.trains:  # type: ignore[union-attr]
        yield "pack", "each gradient is delivered", "a training step adds to one bundle of sums"
    if (returned := results_of(graph).get(OWN_OUTPUTS.key)) is None or value_of(returned) != OWN_OUTPUTS:
        yield "output", "results are delivered", f"pipeline rank {pp_rank} does not return its batch's outputs"
    for node in calls(graph, ops.start):
        collective = collective_of(node)
        bundle = collective.operands[0]
        if isinstance(bundle, Bundle) and (step := collective.steps[0]).kind in (Kind.SEND, Kind.RECEIVE):
            ends = staging.placement[bundle.stage], staging.placement[bundle.reader]
            if step.members != tuple(sorted(ends)) or ends[step.kind is Kind.RECEIVE] != pp_rank:
                yield node, "transfers match", f"{bundle.name} goes from pipeline rank {ends[0]} to {ends[1]}"


class _Meeting(NamedTuple):
    """An operation that ends only when all of these pipeline ranks have reached it on this stream."""

    stream: str
    pp_ranks: tuple[int, ...]
    subject: str


#: A pipeline rank's posts (False) and waits (True), in order.
_Row = list[tuple[bool, _Meeting]]


def _meetings(graph: fx.Graph, everyone: tuple[int, ...]) -> Iterator[tuple[bool, _Meeting]]:
    started: dict[Any, list[_Meeting]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is ops.start:
            collective = collective_of(node)
            for step in (step for step in collective.steps if step.axis is Axis.PIPELINE):
                is_message = step.kind in (Kind.SEND, Kind.RECEIVE)
                subject = collective.names[0] if is_message else f"{step} of {list(collective.names)}"
                meeting = _Meeting(collective.stream, step.members or everyone, subject)
                started[node].append(meeting)
                yield False, meeting
                if collective.stream == COMPUTE:
                    yield True, meeting
        elif node.target is ops.wait and collective_of(handle := node.all_input_nodes[0]).stream != COMPUTE:
            yield from ((True, meeting) for meeting in started[handle])


def _ordering(rows: list[_Row]) -> Faults:
    """Check that the pipeline ranks' transfers match and cannot deadlock.

    The rules are NCCL's, which are stricter than gloo's: there are no tags, and a stream runs one operation at a time.
    """
    needs: dict[Hashable, list[Hashable]] = defaultdict(list)
    posted: dict[tuple[str, tuple[int, ...]], dict[int, list[_Meeting]]] = defaultdict(lambda: defaultdict(list))
    for pp_rank, row in enumerate(rows):
        previous: list[Hashable] = []
        last_on: dict[str, _Meeting] = {}
        for waits, meeting in row:
            if waits:
                needs[pp_rank, meeting] += [*(p for p in previous if p != (pp_rank, meeting)), meeting]
                previous = [(pp_rank, meeting)]
            else:
                needs[meeting] += previous + ([last_on[meeting.stream]] if meeting.stream in last_on else [])
                last_on[meeting.stream] = meeting
                posted[meeting.stream, meeting.pp_ranks][pp_rank].append(meeting)
    for (stream, pp_ranks), queues in posted.items():
        for turn in zip_longest(*(queues[pp_rank] for pp_rank in pp_ranks)):
            if len(set(turn)) > 1:
                found = ", ".join(
                    f"pipeline rank {p} posts {m.subject if m else 'nothing'}" for p, m in zip(pp_ranks, turn)
                )
                yield next(filter(None, turn)).subject, "transfers match", f"at the same turn of {stream}, {found}"
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = [_describe(event) for event in reversed(error.args[1])]
        yield cycle[0], "no deadlock", "it is in a cycle: " + ", which waits for ".join(k for k, _ in groupby(cycle))


def _describe(event: Any) -> str:
    if isinstance(event, _Meeting):
        return f"{event.subject} among pipeline ranks {list(event.pp_ranks)}"
    return f"pipeline rank {event[0]} at wait({event[1].subject})"
