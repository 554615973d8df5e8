"""The rules that one graph obeys on its own: every value is defined, live and of the right type where it is read."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, NoReturn

from torch import fx

from .. import ops
from ..aten import last_node, results_of
from ..bundles import BodyCall, BundleSignature
from ..cuts import Split, SplitTokens
from ..deals import Dealt
from ..ops import Collective, Kind, collective_of, value_of
from ..placement import Axis, Owned, Partial, Replicate, Shard
from ..redistribution import OWNER, Redistribution, placement_of, placement_text
from ..region import Region
from ..routing import Routed
from ..values import Key, Role, Value

#: For each kind of step, the placements that it takes and those that it leaves.
_TRANSITIONS: dict[Kind, tuple[Any, Any]] = {
    Kind.ALL_GATHER: ((Shard, Split, SplitTokens, Dealt), Replicate),
    Kind.GATHER: (Split, Owned),
    Kind.BROADCAST: (Owned, Replicate),
    Kind.REDUCE_SCATTER: (Partial, (Shard, SplitTokens, Dealt)),
    Kind.REDUCE: (Partial, Owned),
    Kind.ALL_REDUCE: (Partial, (Replicate, Owned)),
    Kind.ALL_TO_ALL: ((Shard, Dealt, Routed), (Shard, Dealt, Routed)),
    Kind.SEND: (Owned, Owned),
    Kind.RECEIVE: (Owned, Owned),
}
#: The type of each ordered op's first argument.
_SUBJECTS = {ops.run: Region, ops.call: BodyCall} | dict.fromkeys(
    (ops.pack, ops.unpack, ops.split, ops.join), BundleSignature
)


class Broken(Exception):
    """A broken rule, before the pass at fault is known."""

    def __init__(self, node: fx.Node | str, rule: str, detail: str) -> None:
        self.node, self.rule, self.detail = str(node), rule, detail


def check_graph(graph: fx.Graph, frees: bool) -> None:
    """Raise `Broken` if a graph breaks a rule. `frees`: whether the graph must free what it does not return."""
    defined_before_use(graph)
    _GraphCheck(graph, frees).run()


def check_trace(graph: fx.Graph) -> None:
    defined_before_use(graph)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and "origin" not in node.meta:
            raise Broken(node, "only known ops", "it has no origin and no type; add ATen ops with ir.add_node")
        _check_placements(node)


def _check_placements(node: fx.Node) -> None:
    """Check that the members hold a node's operands as it needs them. What is whole, its owner has too."""
    if "reads" not in node.meta:
        return
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), operands.append)
    for operand, needed in zip(operands, node.meta["reads"]):
        held = placement_of(operand)
        if None not in (held, needed) and held != needed and (held, needed) != (Replicate(), OWNER):
            assert held
            detail = f"{operand} is {placement_text(held)}, where {placement_text(needed)} is needed"
            raise Broken(node, "placements agree", detail)


def defined_before_use(graph: fx.Graph) -> None:
    seen = set()
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if source not in seen:
                waited = source.target is ops.wait or any(n.target is ops.wait for n in source.all_input_nodes)
                rule = "no use before wait" if waited else "no use before definition"
                raise Broken(node, rule, f"it reads {source}, which does not come before it")
        seen.add(node)
    if not graph.find_nodes(op="output") or last_node(graph).op != "output":
        raise Broken("output", "results are delivered", "the graph does not end with its output")


class _GraphCheck:
    """Follows one graph from its placeholders to its output, tracking what is live."""

    def __init__(self, graph: fx.Graph, frees: bool) -> None:
        self.graph, self.frees = graph, frees
        self.values: dict[fx.Node, Value] = {}
        self.sources: list[fx.Node] = []  # the nodes whose results are taken apart
        self.freed: set[fx.Node] = set()
        self.in_flight: dict[fx.Node, None] = {}
        self.lent: dict[fx.Node, fx.Node] = {}  # an operand, and the start that may still be reading it

    def run(self) -> None:
        checks = {
            **dict.fromkeys(ops.ORDERED, self.ordered),
            ops.start: self.start,
            ops.wait: self.wait,
            ops.free: self.free,
            ops.apply: self.apply,
            ops.accumulate: self.accumulate,
            ops.absent: lambda node: None,
            operator.getitem: self.getitem,
        }
        for node in self.graph.nodes:
            if node.op == "output":
                self.output(node)
                continue
            if node.op == "placeholder":
                if not isinstance(node.meta.get("value"), Value):
                    raise Broken(node, "only known ops", "a placeholder needs a Value")
            elif node.op == "call_function" and node.target in checks:
                checks[node.target](node)
            else:
                raise Broken(node, "only known ops", f"{node.target} is not an op of the IR; use ir.apply_to")
            if node.target in ops.YIELDING:
                self.sources.append(node)
            elif node.target is not ops.free:
                self.values[node] = value = value_of(node)
                if value.role is Role.HANDLE:
                    self.in_flight[node] = None

    def read(self, node: fx.Node, operand: Any, expected: Value | None = None) -> Value:
        """The value of one operand, which must be live and, if one is expected, equal to that."""
        if not isinstance(operand, fx.Node) or operand not in self.values:
            wanted = f" in place of {expected.key}" if expected else ""
            raise Broken(node, "operands agree", f"it is given {operand!r}{wanted}, which is not a tensor")
        value = self.values[operand]
        if value.role is Role.HANDLE:
            raise Broken(node, "no use before wait", f"it reads the handle {operand}, not the result of its wait")
        if operand in self.freed:
            raise Broken(node, "no use after free", f"{value.key} has been freed")
        if operand in self.lent and (node.target is ops.free or _overwrites(collective_of(self.lent[operand]))):
            raise Broken(node, "no use before wait", f"{self.lent[operand]} is still working on {value.key}")
        if expected is not None and expected != value:
            self.compare(node, value, expected)
        return value

    def compare(self, node: fx.Node, value: Value, expected: Value) -> None:
        def differ(rule: str, found: object, wanted: object) -> NoReturn:
            raise Broken(node, rule, f"{value.key} has {found}, where {wanted} is needed")

        if value.key != expected.key:
            raise Broken(node, "operands agree", f"it is given {value.key} in place of {expected.key}")
        if value.shape != expected.shape:
            differ("shapes agree", f"shape {value.shape}", expected.shape)
        if value.dtype != expected.dtype:
            differ("dtypes agree", value.dtype, expected.dtype)
        if value.placements != expected.placements:
            differ("placements agree", value.placements, expected.placements)
        if value.on_host != expected.on_host:
            differ("placements agree", *(f"{'host' if v.on_host else 'device'} memory" for v in (value, expected)))

    def read_all(self, node: fx.Node, expected: tuple[Value, ...]) -> None:
        operands = ops.operands_of(node)
        if len(operands) != len(expected):
            raise Broken(node, "operands agree", f"it has {len(operands)} operands, not {len(expected)}")
        for operand, value in zip(operands, expected):
            self.read(node, operand, value)

    def ordered(self, node: fx.Node) -> None:
        subject: Any = node.args[0] if node.args else None
        if not isinstance(subject, expected := _SUBJECTS[node.target]):  # type: ignore[index]
            raise Broken(node, "only known ops", f"{subject!r} is not a {expected.__name__}")
        self.read_all(node, subject.operands)  # type: ignore[attr-defined]

    def start(self, node: fx.Node) -> None:
        collective = node.args[0] if node.args else None
        if (
            not isinstance(collective, Collective)
            or not collective.operands
            or not (collective.steps or collective.direction)
        ):
            raise Broken(node, "only known ops", "it starts no collective")
        for operand in ops.operands_of(node):
            if _overwrites(collective) and isinstance(operand, fx.Node) and operand in self.values:
                value = self.values[operand]
                is_reduced = bool(collective.steps and value.placements and Partial() not in value.placements)
                if operand in self.lent or is_reduced:
                    raise Broken(node, "each gradient is reduced once", f"{value.key} is reduced a second time")
        self.read_all(node, collective.operands)
        _check_steps(node, collective)
        self.lent.update(dict.fromkeys(node.all_input_nodes, node))

    def wait(self, node: fx.Node) -> None:
        handle = node.args[0] if node.args else None
        if not isinstance(handle, fx.Node) or handle not in self.in_flight:
            raise Broken(node, "each start is waited for once", f"{handle} is not a collective in flight")
        del self.in_flight[handle]
        for operand in handle.all_input_nodes:
            self.lent.pop(operand, None)

    def getitem(self, node: fx.Node) -> None:
        source, index = node.args
        if not isinstance(source, fx.Node) or source.target not in ops.YIELDING:
            rule = "no use before wait" if source in self.in_flight else "operands agree"
            raise Broken(node, rule, f"{source} yields no results to take apart")
        if index not in range(len(ops.yielded_by(source))):
            raise Broken(node, "operands agree", f"{source} has no result {index}")

    def free(self, node: fx.Node) -> None:
        for operand in node.args:
            self.read(node, operand)
            self.freed.add(operand)  # type: ignore[arg-type]

    def apply(self, node: fx.Node) -> None:
        if len(node.args) != 2 or not callable(node.args[0]):
            raise Broken(node, "operands agree", "apply takes a function and one value")
        self.read(node, node.args[1])
        try:
            value_of(node)
        except Exception as error:
            raise Broken(node, "dtypes agree", f"its function fails on an empty meta tensor: {error!r}") from None

    def accumulate(self, node: fx.Node) -> None:
        total, term = (self.read(node, operand) for operand in node.args)
        if (total.role, term.role, total.name) != (Role.PENDING, Role.GRADIENT, term.name):
            raise Broken(node, "operands agree", f"it adds {term.key} to {total.key}")

    def output(self, node: fx.Node) -> None:
        results = results_of(self.graph)
        for key, result in results.items():
            if key.role is Role.HANDLE and result in self.in_flight and self.values[result].key == key:
                del self.in_flight[result]
                continue
            found = self.read(node, result).key
            if found != key and (key.role, found) != (Role.PENDING, Key(Role.GRADIENT, key.name)):
                raise Broken(node, "results are delivered", f"it returns {found} as {key}")
        for handle in self.in_flight:
            raise Broken(handle, "each start is waited for once", f"nothing waits for {collective_of(handle)!r}")
        for source in self.sources:
            taken: list[Any] = [user.args[1] for user in source.users]
            if sorted(taken) != list(range(len(ops.yielded_by(source)))):
                raise Broken(source, "no buffer leaks", "each of its results must be taken exactly once")
        for source, value in self.values.items():
            if value.role is Role.GRADIENT and all(user.target is ops.free for user in source.users):
                raise Broken(source, "each gradient is delivered", f"{value.key} is computed and dropped")
        if not self.frees:
            return
        returned = {*results.values(), *self.lent}
        for source, value in self.values.items():
            lasting = value.role is Role.HANDLE or ops.is_lasting(source)
            if not lasting and source not in self.freed and source not in returned:
                raise Broken(source, "no buffer leaks", f"{value.key} is neither freed nor returned")


def _overwrites(collective: Collective) -> bool:
    return collective.reduces and not collective.redistribution


def _check_redistribution(node: fx.Node, collective: Collective, moved: Redistribution) -> None:
    (step,), (operand, *_), (result,) = collective.steps, collective.operands, collective.results
    takes, leaves = _TRANSITIONS[step.kind]
    if step.axis is not moved.axis or not isinstance(moved.source, takes) or not isinstance(moved.target, leaves):
        raise Broken(node, "placements agree", f"{step} cannot take {operand.key} from {moved!r}")
    for value, placement in ((operand, moved.source), (result, moved.target)):
        if moved.axis is Axis.TENSOR and value.placements is not None and value.placements.tensor != placement:
            held = placement_text(value.placements.tensor)
            raise Broken(node, "placements agree", f"it leads from {moved!r}, and {value.key} is {held}")


def _check_steps(node: fx.Node, collective: Collective) -> None:
    """Check that a collective's steps lead from its operands' placements to its results'."""
    if collective.redistribution:
        return _check_redistribution(node, collective, collective.redistribution)
    if [(v.key, v.shape) for v in collective.operands] != [(v.key, v.shape) for v in collective.results]:
        raise Broken(node, "shapes agree", "its results are not its operands")
    if not collective.dtype.is_floating_point and collective.reduces and not collective.dtype.is_complex:
        raise Broken(node, "dtypes agree", f"gradients cannot travel as {collective.dtype}")
    spaces = {(operand.on_host, result.on_host) for operand, result in zip(collective.operands, collective.results)}
    if len(spaces) > 1 or (True, True) in spaces:
        raise Broken(node, "placements agree", "its tensors do not all go one way between the host and the device")
    if collective.stashes:
        moved = [replace(value, on_host=not value.on_host) for value in collective.operands]
        if collective.steps or moved != list(collective.results):
            raise Broken(node, "placements agree", "activations are only copied between the host and the device")
        return
    for step in collective.steps:
        carries_bundle = step.kind in (Kind.ALL_TO_ALL, Kind.SEND, Kind.RECEIVE)
        if carries_bundle != (collective.operands[0].role is Role.BUNDLE):
            raise Broken(node, "operands agree", f"{step} cannot carry {collective.operands[0].key}")
        if step.divisor is not None and (type(step.divisor) is not int or step.divisor < 1):
            raise Broken(node, "only known ops", f"a divisor is a whole number above 0, not {step.divisor!r}")
    for operand, result in zip(collective.operands, collective.results):
        placements, final = operand.placements, result.placements
        if placements is None or final is None:
            raise Broken(node, "placements agree", f"{operand.key} has no placements")
        for step in collective.steps:
            takes, leaves = _TRANSITIONS[step.kind]
            if not isinstance(placements.on(step.axis), takes) or not isinstance(final.on(step.axis), leaves):
                raise Broken(node, "placements agree", f"{step} cannot take {operand.key} from {placements} to {final}")
            placements = placements.having(step.axis, final.on(step.axis))
        if placements != final:
            raise Broken(node, "placements agree", f"its steps leave {operand.key} as {placements}, not {final}")
