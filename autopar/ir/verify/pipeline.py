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
from ..ops import COMPUTE, collective_of, value_of
from ..pipeline import PHASES, Directive, Message, PipelineTask, Staging, Verb, body_name, signature
from ..placement import Axis
from ..plan import Plan
from ..region import Region
from ..rewrite import calls, placeholders
from ..values import Role, Value

#: Where a rule is broken, the rule, and how.
Faults = Iterator[tuple[Any, str, str]]


class PipelineCheck:
    """Finds the faults in a pipeline's programs.

    It remembers what it has proved: most passes that change a graph leave its tasks and its meetings as they were.
    """

    def __init__(self) -> None:
        self._premises: object = None
        self._signed: defaultdict[int, set[Region]] = defaultdict(set)  # by pipeline rank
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
                yield from _schedule(plan, staging, pp_rank, program.forward or fx.Graph(), self._signed[pp_rank])
        everyone = tuple(range(len(plan.programs)))
        for graphs in zip(*((program.forward, program.backward) for program in plan.programs)):
            rows = [list(_meetings(staging, graph, everyone)) if graph else [] for graph in graphs]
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
        Verb.FORWARD: (before, stage.forward_sends + stage.saved + stage.outputs),
        Verb.BACKWARD: (after + stage.saved, stage.backward_sends),
        Verb.INPUT_GRAD: (after + stage.saved, stage.backward_sends + stage.deferred),
        Verb.WEIGHT_GRAD: (stage.deferred, ()),
    }
    for verb, (handed, owed) in contracts.items():
        if graph := bodies.get(name := body_name(index, verb)):
            results, known = results_of(graph), set(handed)
            for node in placeholders(graph, Role.ACTIVATION).values():
                if value_of(node) not in known:
                    yield node, "operands agree", f"nothing hands {value_of(node).key} to {name} as it reads it"
            for value in owed:
                if value.key not in results or value_of(results[value.key]) != value:
                    yield "output", "results are delivered", f"{name} does not return {value.key} as it is expected"
            if verb in (Verb.BACKWARD, Verb.WEIGHT_GRAD):
                for missing in set(stage.gradients) - {key.name for key in results if key.role is Role.GRADIENT}:
                    yield "output", "each gradient is delivered", f"{name} does not add to the gradient of {missing}"


def _task(node: fx.Node) -> PipelineTask | None:
    region = node.args[0] if node.target is ops.run else None
    return region.body if isinstance(region, Directive) else None


def _schedule(plan: Plan, staging: Staging, pp_rank: int, graph: fx.Graph, signed: set[Region]) -> Faults:
    """Check that every microbatch passes once through each of this pipeline rank's stages.

    `signed` holds the tasks known to be well typed.
    """
    feed, collect, trains = PipelineTask(Verb.FEED), PipelineTask(Verb.COLLECT), plan.trains
    own, bodies = staging.stages_at(pp_rank), plan.programs[pp_rank].bodies
    done: Counter[PipelineTask] = Counter()
    taken: set[str] = set()
    closed: set[int] = set()  # the stages whose gradients have been taken
    for node in calls(graph, ops.run):
        region: Any = node.args[0]
        if (task := _task(node)) is None:
            yield node, "only known ops", "a schedule runs tasks; regions belong in a stage's body"
            continue
        if task.verb in PHASES or task.message:
            typed = list(region.operands), list(region.results)
            if region in signed or typed == signature(task, staging, pp_rank, trains):
                signed.add(region)
            else:
                yield node, "operands agree", f"{task} is not given its own bundles"
            for result in node.users:
                if len([user for user in result.users if user.target is not ops.free]) != 1:
                    yield node, "transfers match", f"{value_of(result).key} must be read or waited for exactly once"
        if task.verb in PHASES:
            if body_name(task.stage, task.verb) not in bodies or not done[feed]:
                yield node, "operands agree", f"{task} lacks its body or its inputs"
            if done[collect] if task.verb is Verb.FORWARD else task.stage in closed:
                yield node, "results are delivered", f"{task} runs after its results were taken"
        elif task.verb is Verb.PACK and task.names != staging.weights_of(task.stage):
            yield node, "operands agree", f"{task} does not hold the stage's weights"
        elif task.verb is Verb.TAKE:
            taken.update(task.names)
            closed.update(stage for stage in own if not taken.isdisjoint(staging.weights_of(stage)))
        done[task] += 1
    for verb in (Verb.FEED, Verb.COLLECT):
        if done[PipelineTask(verb)] != 1:
            yield verb, "results are delivered", f"pipeline rank {pp_rank} must run it once"
    valid = {(1, 1, 0, 0), (1, 0, 1, 1)} if plan.trains else {(1, 0, 0, 0)}
    for stage in own:
        for microbatch in range(plan.microbatches):
            if tuple(done[PipelineTask(verb, stage, microbatch)] for verb in PHASES) not in valid:
                yield f"stage{stage}", "each microbatch runs once", f"microbatch {microbatch} is missing or repeated"


class _Meeting(NamedTuple):
    """An operation that ends only when all of these pipeline ranks have reached it on this stream."""

    stream: str
    pp_ranks: tuple[int, ...]
    subject: Message | Verb | tuple[Value, ...] | str


#: A pipeline rank's posts (False) and waits (True), in order.
_Row = list[tuple[bool, _Meeting]]


def _meetings(staging: Staging, graph: fx.Graph, everyone: tuple[int, ...]) -> Iterator[tuple[bool, _Meeting]]:
    links, started = staging.links(), dict[Any, list[_Meeting]]()
    for node in graph.nodes:
        task = _task(node)
        if task and task.message:
            first, second = sorted(staging.ends(task.message))
            yield task.verb is Verb.WAIT, _Meeting(links[first, second], (first, second), task.message)
        elif task and task.verb in (Verb.FEED, Verb.COLLECT):
            yield from ((waits, _Meeting(COMPUTE, everyone, task.verb)) for waits in (False, True))
        elif node.target is ops.start:
            collective = collective_of(node)
            for step in (step for step in collective.steps if step.axis is Axis.PIPELINE):
                meeting = _Meeting(collective.stream, step.members or everyone, f"{step} of {list(collective.names)}")
                started.setdefault(node, []).append(meeting)
                yield from ((waits, meeting) for waits in (False, True)[: 1 + (collective.stream == COMPUTE)])
        elif node.target is ops.wait:
            yield from ((True, meeting) for meeting in started.get(node.args[0], ()))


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
