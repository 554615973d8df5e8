"""A plan as text to read and diff. It prints broken plans too, since those are the ones that get read."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from ..strategy.units import format_bytes
from . import ops
from .bundles import Bundle, BundleSignature
from .loops import loops_in
from .ops import Collective, Purpose, value_of
from .placement import AXES, Owned, Placements, Replicate, Shard
from .plan import Plan, Progress
from .redistribution import placement_text
from .region import IdleBody, Region
from .values import Role, Value, size_of

_WIDTH = 120
_LONGEST_LIST = 3
_SAVED = "saved"


class Statement(NamedTuple):
    """A node, with the `getitem`s that take it apart folded in."""

    node: fx.Node
    results: list[str]
    callee: str
    arguments: list[str]
    comment: str


def plan_text(plan: Plan) -> str:
    mesh = ", ".join(f"{axis}={size}" for axis, size in plan.mesh._asdict().items())
    lines = [repr(plan.strategy), f"mesh: {mesh}"]
    if not plan.reduces or plan.accumulates:
        lines.append("backward adds to pending gradients, and " + ("reduces them" if plan.reduces else "keeps them"))
    lines += ["", "parameters:"]
    for name, parameter in plan.parameters.items():
        facts = [_type(parameter.dtype, parameter.shape), *([] if parameter.trainable else ["frozen"])]
        for field in ("compute_dtype", "reduce_dtype"):
            if getattr(parameter, field) != parameter.dtype:
                facts.append(f"{field}={_show(getattr(parameter, field))}")
        for field in ("state", "gradient", "weight"):
            on_host = parameter.weight_on_host if field == "weight" else parameter.state_on_host
            if placed := "+".join(filter(None, (_placements(getattr(parameter, field)), "host" * on_host))):
                facts.append(f"{field}={placed}")
        lines.append(f"    {name}: {', '.join(facts)}")
    if plan.trace:
        lines += [f"# {note}" for note in plan.trace.notes]
    if plan.trace and Progress.REGIONS not in plan.progress:
        lines += [
            "",
            "trace:",
            *(f"    # {rewrite}" for rewrite in plan.trace.rewrites),
            *_aten_lines(plan.trace.graph),
        ]
    for name, graph in named_graphs(plan).items():
        lines += ["", f"{name}:", *(line for statement in statements(plan, graph) for line in _lines(statement))]
    return _joined(lines)


def regions_text(plan: Plan) -> str:
    """The ATen ops inside each region."""
    lines, first = [], dict[Any, Region]()
    for region in dict.fromkeys(region for program in plan.programs for region in program.regions):
        idle = isinstance(region.body, IdleBody)
        body: Iterable[str] = ["    # runs on another member" if idle else "    # runs its module eagerly"]
        if isinstance(region.body, fx.Graph):
            same = first.setdefault(region.body, region)
            body = _aten_lines(region.body) if same is region else [f"    # runs the ops of {same!r}"]
        lines += ["", f"{region!r}:", *body]
    for loop in dict.fromkeys(loop for graph in first for loop in loops_in(graph)):
        lines += ["", f"{loop!r}, for each {loop.step} of {loop.count} tokens:", *_aten_lines(loop.body)]
    return _joined(lines)


def variants_text(plan: Plan) -> str:
    """The ATen ops of each variant, once it has a graph of its own."""
    variants = plan.variants.items() if Progress.LOWERED in plan.progress else ()
    return _joined(line for variant, graph in variants for line in (f"{variant}:", *_aten_lines(graph), ""))


def named_graphs(plan: Plan) -> dict[str, fx.Graph]:
    names = {
        graph: f"pipeline rank {pp_rank}, {name}" if len(plan.programs) > 1 else name
        for pp_rank, program in enumerate(plan.programs)
        for name, graph in program.entries().items()
    }
    return {names.get(graph, f"graph {index}"): graph for index, graph in enumerate(plan.graphs())}


def _joined(lines: Iterable[str]) -> str:
    """Join lines, escaping unprintable characters: a module's name may hold anything, and must not break its line."""
    escaped = (line if line.isprintable() else line.encode("unicode_escape").decode() for line in lines)
    return "".join(f"{line}\n" for line in escaped)


def statements(plan: Plan, graph: fx.Graph) -> Iterator[Statement]:
    """Yield a graph's nodes as statements to print.

    Values are named by what they hold, not by their node's number, so that a pass changes only the lines it means to.
    """
    for node in graph.nodes:
        if node.op == "placeholder" or (node.target is operator.getitem and _is_taken_apart(node.args[0])):
            continue
        if node.op == "output":
            results = node.args[0] if node.args else None
            yield Statement(node, [], "return", _list(results.values() if isinstance(results, Mapping) else []), "")
            continue
        parts = sorted(user for user in node.users if user.target is operator.getitem and _is_taken_apart(node))
        made = parts or ([node] if node.users or _value(node) else [])
        callee, operands, options, comment = _show(node.target), list(node.args), [], ""
        subject = operands[0] if operands else None
        if isinstance(subject, Region):
            callee = repr(operands.pop(0))
            comment = "on another member" if isinstance(subject.body, IdleBody) else "eager"
            comment = f"{len(subject.body.nodes)} nodes" if isinstance(subject.body, fx.Graph) else comment
        elif isinstance(subject, BundleSignature):
            del operands[0]
        elif isinstance(subject, Collective):
            options, comment = _options(subject), _carried(plan, subject)
        arguments = [_show(subject), *_members(operands[1:]), *options] if options else _list(operands)
        arguments += [f"{key}={_show(value)}" for key, value in node.kwargs.items()]
        yield Statement(node, _list(made), callee, arguments, comment)


def _options(collective: Collective) -> list[str]:
    options = [] if collective.purpose is Purpose.ACTIVATION else [f"dtype={_show(collective.dtype)}"]
    if collective.reduces and collective.steps:
        options.append(f"divisor={'*'.join(str(step.divisor or step.axis) for step in collective.steps)}")
    options.append(f"stream={collective.stream}")
    return [*options, "in_place"] if collective.in_place else options


def _carried(plan: Plan, collective: Collective) -> str:
    """Describe what a collective carries: its bytes, or the types in a bundle that a stage sends."""
    bundle = collective.operands[0]
    if moved := collective.redistribution:
        return f"{_type(collective.dtype, moved.shape)}, {moved!r}"
    if collective.stashes:
        blocks = {value.storage for value in collective.operands if value.storage}
        nbytes = sum(block.nbytes for block in blocks)
        return format_bytes(nbytes) if isinstance(nbytes, int) else f"{nbytes} bytes"
    if not isinstance(bundle, Bundle):
        return format_bytes(collective.nbytes)
    values = plan.stages[bundle.stage].values_in(bundle) if 0 <= bundle.stage < len(plan.stages) else ()
    return ", ".join(_type(value.dtype, value.shape) for value in values)


def _is_taken_apart(source: object) -> bool:
    return isinstance(source, fx.Node) and source.op == "call_function" and source.target is not ops.start


def _lines(statement: Statement) -> list[str]:
    _, results, callee, arguments, comment = statement
    words = [f"{result}," for result in results[:-1]] + [f"{result} =" for result in results[-1:]]
    call = [f"{argument}," for argument in arguments[:-1]] + [f"{(arguments or [''])[-1]})"]
    words += [f"{callee}({call[0]}", *call[1:]]
    lines = [f"    {words[0]}"]
    for word in words[1:]:
        if len(lines[-1]) + len(word) >= _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {word}"
    lines[-1] += f"  # {comment}" if comment else ""
    return lines


def _value(node: object) -> Value | None:
    try:
        value = value_of(node)  # type: ignore[arg-type]
    except Exception:  # a node that is not one value, or that a pass has broken
        return None
    return value if isinstance(value, Value) else None


def _family(node: object) -> str | None:
    """What a value is listed under, if many of its kind may be folded."""
    value = _value(node)
    if value is None or not isinstance(node, fx.Node):
        return None
    if isinstance(value, Bundle):
        return None
    if value.role is Role.ACTIVATION:
        return _SAVED if node.op == "placeholder" or any(user.op == "output" for user in node.users) else None
    part = value.placements is not None and isinstance(value.placements.shard, Shard | Owned)
    return f"{value.role}_part" if part and value.role is not Role.STATE else str(value.role)


def _list(items: Iterable[Any]) -> list[str]:
    families: dict[object, list[Any]] = {}
    for position, item in enumerate(items):
        families.setdefault(_family(item) or position, []).append(item)
    words: list[str] = []
    for family, members in families.items():
        if len(members) <= _LONGEST_LIST:
            words += map(_show, members)
        else:
            scope = "" if family == _SAVED else f"{_scope(members)}*: "
            words.append(f"*{family}[{scope}{len(members)}]")
    return words


def _members(operands: list[Any]) -> list[str]:
    """Name every member of a bucket, since the passes decide them. What their names share is said once."""
    families = {_family(operand) for operand in operands}
    if len(operands) < 2 or len(families) > 1 or None in families:
        return [*map(_show, operands)]
    scope = _scope(operands)
    words = [value_of(operand).name.removeprefix(scope) for operand in operands]
    return [f"*{families.pop()}[{scope}{{{words[0]}", *words[1:-1], f"{words[-1]}}}]"]


def _scope(nodes: list[fx.Node]) -> str:
    """The module that holds all these values, with a dot after it."""
    levels = zip(*(value_of(node).name.split(".")[:-1] for node in nodes))
    return "".join(f"{level[0]}." for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _show(item: Any) -> str:
    if isinstance(item, fx.Node):
        value = _value(item)
        if value is None:
            return item.name
        return value.name if value.role is Role.ACTIVATION else f"{_family(item) or value.role}[{value.name}]"
    if isinstance(item, Value):
        return str(item.key)
    if isinstance(item, list | tuple) and not hasattr(item, "_fields"):
        return f"[{', '.join(map(_show, item))}]"
    if isinstance(item, torch.dtype) or hasattr(item, "overloadpacket"):
        return str(item).removeprefix("torch.")
    return getattr(item, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(item))


def _aten_lines(graph: fx.Graph) -> Iterator[str]:
    def place(node: fx.Node) -> str:
        origin = node.meta.get("origin")
        return f"{origin.path or 'model'}, {'backward' if origin.backward else 'forward'}" if origin else ""

    def show(item: Any) -> str:
        return _show(fx.map_arg(item, lambda node: _Word(_show(node) if node.op == "placeholder" else node.name)))

    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for where, nodes in itertools.groupby(calls, place):
        yield from [f"    # {where}"] if where else []
        for node in nodes:
            fake = node.meta.get("val")
            kind = f": {_type(fake.dtype, map(size_of, fake.shape))}" if isinstance(fake, torch.Tensor) else ""
            arguments = [*map(show, node.args), *(f"{key}={show(value)}" for key, value in node.kwargs.items())]
            yield f"    {node.name}{kind} = {_show(node.target)}({', '.join(arguments)})"
    for output in graph.find_nodes(op="output"):
        results = output.args[0]
        if isinstance(results, Mapping):
            yield from (f"    return {key} = {show(node)}" for key, node in results.items())
        else:
            yield f"    return {show(results)}"


class _Word(str):
    def __repr__(self) -> str:
        return str(self)


def _type(dtype: torch.dtype | None, shape: Iterable[object]) -> str:
    return f"{_show(dtype)}[{', '.join(map(str, shape))}]"


def _placements(placements: Placements) -> str:
    words: list[str] = []
    for axis, placement in zip(AXES, placements):
        if isinstance(placement, Owned):
            words.append(f"{axis}:owned{list(placement.indices)}")
        elif isinstance(placement, Shard):
            words.append(f"{axis}:dim{placement.dim}" if placement.dim else f"{axis}:rows")
        elif placement != Replicate():
            words.append(f"{axis}:{placement_text(placement)}")
    return "+".join(words)
