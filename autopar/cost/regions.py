"""The work and the memory that a region takes, as expressions in the input's dimensions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.utils import flop_counter

from ..analysis import einsums
from ..analysis import flops as flop_formulas
from ..analysis.reuse import reusable
from ..analysis.rules import OperandUse, rule_for
from ..ir import Region, Role
from ..ir.aten import arguments, aten, is_fused, viewed, written
from ..ir.loops import ADD_PRODUCT, Loop, in_chunks, shortcut
from ..ir.values import Size, Sizes, evaluate, size_of
from ..kernels.attention import Keys
from ..torch_compat.operators import run_and_save_rng_state, run_with_rng_state, schema_of
from .fusion import Fusible, kernels_of
from .hardware import Hardware

#: On a CPU, causal attention takes about as long as if it skipped nothing in a band of this many keys on the diagonal.
_CPU_BAND = 512

__all__ = ["Footprint", "RegionCost", "RegionCosts", "Work", "model_flops", "op_work", "region_seconds", "region_work"]


class Work(NamedTuple):
    """What some ops do. Each field is a number, or a sympy expression in the input's symbolic dimensions."""

    float32_flops: Size = 0
    half_flops: Size = 0
    float32_attention: Size = 0  # flops too
    half_attention: Size = 0
    masked: Size = 0  # the flops of attention that a causal mask hides
    diagonal: Size = 0  # those of them that a CPU computes all the same
    moved: Size = 0  # bytes read and written
    exponentials: Size = 0
    ops: Size = 0

    def at(self, sizes: Sizes) -> Work:
        return Work(*(evaluate(amount, sizes) for amount in self))

    def seconds(self, hardware: Hardware) -> Any:
        attention = self.float32_attention / hardware.float32_flops + self.half_attention / hardware.half_flops
        skipped = self.masked - self.diagonal if hardware.device == "cpu" else self.masked
        attention -= skipped / (hardware.half_flops if self.half_attention else hardware.float32_flops)
        working = (
            self.float32_flops / hardware.float32_flops
            + self.half_flops / hardware.half_flops
            + attention / hardware.attention_share
            + self.moved / hardware.memory_bandwidth
            + self.exponentials * hardware.exp_seconds
        )
        launching = self.ops * hardware.op_seconds
        # The host launches an accelerator's next kernels while it works.
        return working + launching if hardware.device == "cpu" else max(working, launching)


class Footprint(NamedTuple):
    """The memory of a result: an operand's, by its position, or else a new block, which other results may share."""

    operand: int | None
    block: object = None
    nbytes: int = 0


@dataclass(frozen=True)
class RegionCost:
    """The time and the memory that a region takes at one set of sizes."""

    seconds: float
    results: tuple[Footprint | None, ...]  # None for a gradient that is absent
    #: What the region has allocated when that is most: weights' gradients, and all else.
    peak_gradients: int
    peak_activations: int
    ops: int = 1


class _Tensor(NamedTuple):
    shape: tuple[Size, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> Size:
        return math.prod(self.shape) * self.dtype.itemsize


class _Op(NamedTuple):
    """All that a node's cost depends on. Nodes are referred to by position, so equal regions give equal ops."""

    target: Any  # None for an operand
    sources: tuple[int, ...]
    results: tuple[_Tensor | None, ...]
    view_of: int | None = None
    item: int | None = None  # which result of its source it takes
    arguments: Any = None  # for a formula: they hold shapes in place of tensors
    overwrites: int | None = None
    exponentials: int = 0  # for each element


class _Body(NamedTuple):
    ops: tuple[_Op, ...]
    results: tuple[int | None, ...]
    gradients: tuple[bool, ...]
    fused: bool  # the script has given some of it to `torch.compile`


def region_work(region: Region, fuses: bool = False) -> Work:
    """Add up a region's work. An opaque one, whose ops are unknown, counts as matrix products with its weights."""
    if isinstance(region.body, fx.Graph):
        return _work(_describe(region), fuses)
    values = (*region.operands, *region.results)
    weights = [value for value in region.operands if value.role is Role.WEIGHT]
    data = [value for value in values if value.role not in (Role.WEIGHT, Role.GRADIENT) and len(value.shape) > 1]
    rows = math.prod(data[0].shape[:-1]) if data else 1
    flops = (4 if region.tangents else 2) * rows * sum(math.prod(value.shape) for value in weights)
    half = any(value.dtype and value.dtype.itemsize == 2 for value in weights)
    return Work(0 if half else flops, flops if half else 0, moved=sum(v.nbytes for v in values), ops=len(values))


def op_work(node: fx.Node) -> Work:
    """The work of one op of a trace."""
    operands = [_Op(None, (), tuple(_tensors(source.meta["val"]))) for source in node.all_input_nodes]
    op = _op(node, {source: position for position, source in enumerate(node.all_input_nodes)})
    return _op_work(op, tuple(operands))


def region_seconds(region: Region, sizes: Sizes, hardware: Hardware) -> float:
    """The time with every tangent present. Cost `region.without(...)` to leave some out."""
    return float(region_work(region).at(sizes).seconds(hardware))


class RegionCosts:
    """Costs regions at one set of sizes, and remembers them for the next plan that has the same ones.

    If it `fuses`, all regions take the time of Inductor's kernels. Their memory is still that of eager ops.
    """

    def __init__(self, sizes: Sizes, hardware: Hardware, fuses: bool = False) -> None:
        self.sizes, self.hardware, self.fuses = sizes, hardware, fuses
        #: Evaluates a size.
        self.number: Callable[[Size], int] = functools.cache(functools.partial(evaluate, sizes=sizes))
        self._regions: dict[tuple[Region | fx.Graph, frozenset[int]], RegionCost] = {}
        self._bodies: dict[tuple[_Body, frozenset[int]], RegionCost] = {}

    def of(self, region: Region, absent: Collection[int] = ()) -> RegionCost:
        """Return a region's cost. `absent` are the positions of the tangents that are None."""
        key = region.body if isinstance(region.body, fx.Graph) else region, frozenset(absent)
        if key not in self._regions:
            self._regions[key] = self._opaque(region) if key[0] is region else self._traced(region, key[1])
        return self._regions[key]

    def _traced(self, region: Region, absent: frozenset[int]) -> RegionCost:
        key = _describe(region), absent
        if key not in self._bodies:
            body = _describe(region.without(absent)) if absent else key[0]
            work = _work(body, self.fuses).at(self.sizes)
            self._bodies[key] = RegionCost(work.seconds(self.hardware), *_memory(body, self.sizes), work.ops)
        return self._bodies[key]

    def _opaque(self, region: Region) -> RegionCost:
        sizes = [evaluate(value.nbytes, self.sizes) for value in region.results]
        gradients = sum(size for size, value in zip(sizes, region.results) if value.role is Role.GRADIENT)
        results = tuple(Footprint(None, index, size) for index, size in enumerate(sizes))
        return RegionCost(region_seconds(region, self.sizes, self.hardware), results, gradients, sum(sizes) - gradients)


def _describe(region: Region) -> _Body:
    assert isinstance(region.body, fx.Graph)
    *nodes, output = region.body.nodes
    position = {node: index for index, node in enumerate(nodes)}
    reused = {node: position[operand] for node, operand in reusable(region.body).items()}
    ops = tuple(_op(node, position, reused.get(node)) for node in nodes)
    returned = tuple(None if node is None else position[node] for node in output.args[0])
    gradients = tuple(value.role is Role.GRADIENT for value in region.results)
    return _Body(ops, returned, gradients, any(map(is_fused, nodes)))


def _op(node: Any, position: dict[Any, int], overwrites: int | None = None) -> _Op:
    fake = node.meta.get("val")
    results = tuple(_tensors(fake))
    if node.op != "call_function":
        return _Op(None, (), results)
    target, args = node.target, node.args
    if target in (run_and_save_rng_state, run_with_rng_state):
        target, *args = args[target is run_with_rng_state :]
        results = results if node.target is run_with_rng_state else (results[0], *_tensors(fake[1]))
    view = viewed(node) or next(iter(written(node) if len(results) == 1 else ()), None)
    item = node.args[1] if target is operator.getitem else None
    formula = None
    if target is in_chunks:
        formula = args[0]
    elif rule_for(target).flops:
        shapes = list(map(_shapes, [arg for arg in args if isinstance(arg, fx.Node)][:4]))
        formula = (*_attended(node, shapes), _band(node, shapes)) if target is node.target else (*shapes, None)
    elif getattr(target, "overloadpacket", None) in flop_counter.flop_registry:
        formula = _shapes(args)
    sources = tuple(position[source] for source in node.all_input_nodes)
    exponentials = rule_for(aten.tanh.default if node.kwargs.get("approximate") == "tanh" else target).exponentials
    return _Op(target, sources, results, position.get(view), item, formula, overwrites, exponentials)


def model_flops(graph: fx.Graph, sizes: Sizes) -> int:
    """Count the flops of a captured graph's products as MFU does, in PaLM's definition.

    Attention counts in full whatever its mask, and without the scores that its backward computes again.
    """
    total = 0
    for node in graph.nodes:
        rule = rule_for(node.target)
        if node.op == "call_function" and (rule.product or rule.einsum is einsums.convolution):
            work = op_work(node)
            attention = evaluate(work.float32_attention + work.half_attention, sizes)
            total += evaluate(work.float32_flops + work.half_flops, sizes)
            total += attention * 4 // 5 if rule.flops is flop_formulas.attention_backward else attention
    return total


def _band(call: fx.Node, shapes: list[Any]) -> tuple[Any, ...] | None:
    """The shapes of causal attention's operands, with only the keys of a CPU's band. None for any other product."""
    if not (given := arguments(call)).get("is_causal"):
        return None
    if given.get("keys") == Keys.OTHERS:  # other members' pieces are hidden wholly or not at all
        return _with_keys(call, shapes, 0)
    length = _shapes(given["key"])[-2]
    return _with_keys(call, shapes, min(length, _CPU_BAND) if isinstance(length, int) else sympy.Min(length, _CPU_BAND))


def _attended(call: fx.Node, shapes: list[Any]) -> tuple[Any, ...]:
    """The shapes of a product's operands, without the keys that attention leaves to a call on the member's own."""
    if (given := arguments(call)).get("keys") != Keys.OTHERS:
        return tuple(shapes)
    length = _shapes(given["key"])[-2]
    return _with_keys(call, shapes, length - length // given["members"])


def _with_keys(call: fx.Node, shapes: list[Any], length: Size) -> tuple[Any, ...]:
    """The shapes of attention's operands, with another number of keys."""
    place = list(arguments(call)).index("key")
    *leading, _, size = shapes[place]
    return (*shapes[:place], (*leading, length, size), *shapes[place + 1 :])


def _tensor(fake: Any) -> _Tensor | None:
    return _Tensor(tuple(map(size_of, fake.shape)), fake.dtype) if isinstance(fake, torch.Tensor) else None


def _tensors(fake: Any) -> Iterator[_Tensor | None]:
    return map(_tensor, fake if isinstance(fake, list | tuple) else [fake])


def _shapes(argument: Any) -> Any:
    if isinstance(argument, fx.Node):
        fake = argument.meta["val"]
        return tuple(map(size_of, fake.shape)) if isinstance(fake, torch.Tensor) else size_of(fake)
    return tuple(map(_shapes, argument)) if isinstance(argument, list | tuple) else argument


@functools.lru_cache(maxsize=256)
def _work(body: _Body, fuses: bool) -> Work:
    fuses = fuses or body.fused
    parts = [_op_work(op, body.ops, fuses) for op in body.ops]
    return Work(*map(sum, zip(Work(), *(_fused(body, parts) if fuses else parts))))


def _fused(body: _Body, parts: list[Work]) -> Iterator[Work]:
    """Yield the work of Inductor's kernels, and of the library's beside them. `parts` is that of the eager ops."""
    steps = []
    for op, part in zip(body.ops, parts):
        shows = op.view_of if op.item is None else op.sources[0]
        is_library = op.arguments is not None or getattr(op.target, "namespace", None) != "aten"
        steps.append(Fusible(op.sources, shows if not part.moved else None, bool(part.moved) and not is_library))
        if steps[-1].fuses:
            yield Work(exponentials=part.exponentials)
        elif part.moved:
            yield part
    for kernel in kernels_of(steps, [result for result in body.results if result is not None]):
        # A lookup reads no more of its table than it writes.
        wholly = {
            source
            for index in kernel.members
            if rule_for(body.ops[index].target).reads is OperandUse.ALL
            for source in body.ops[index].sources
        }
        touched = [*(index for index in kernel.reads if index in wholly), *kernel.writes]
        yield Work(moved=sum(each.nbytes for index in touched for each in body.ops[index].results if each), ops=1)


def _op_work(op: _Op, ops: tuple[_Op, ...], fuses: bool = False) -> Work:
    results = [tensor for tensor in op.results if tensor]
    if op.target is None or op.item is not None or not results:
        return Work()
    if op.target is in_chunks:
        return _loop_work(op.arguments, fuses)
    rule = rule_for(op.target)
    if (
        op.target is shortcut
        or rule.reads is OperandUse.NOTHING
        or (op.view_of is not None and not schema_of(op.target).is_mutable)
    ):
        return Work(ops=1)
    operands = [tensor for source in op.sources for tensor in ops[source].results if tensor]
    wrote = sum(tensor.nbytes for tensor in results)
    read = sum(tensor.nbytes for tensor in operands)
    if rule.reads is not OperandUse.ALL:
        read = wrote if rule.reads is OperandUse.PICKED else 0
    work = Work(moved=read + wrote, exponentials=op.exponentials * math.prod(results[0].shape), ops=1)
    if op.arguments is None:
        return work
    precision = "half" if operands[op.target is ADD_PRODUCT].dtype.itemsize <= 2 else "float32"
    if rule.flops:
        *shapes, band = op.arguments
        flops = rule.flops(*shapes)
        if rule.einsum is einsums.attention:
            if band:
                work = work._replace(masked=flops // 2, diagonal=rule.flops(*band) // 2)
            return work._replace(**{f"{precision}_attention": flops})
    else:
        made = tuple(tensor and tensor.shape for tensor in op.results)
        formula = flop_counter.flop_registry[op.target.overloadpacket]
        flops = formula(*op.arguments, out_val=made if len(made) > 1 else made[0])
    return work._replace(**{f"{precision}_flops": flops})


def _loop_work(loop: Loop, fuses: bool) -> Work:
    """A chunk's work is a fixed part, and a part for each token. Its results are copied into place."""
    work = region_work(loop.region, fuses)
    fixed, one = work.at({loop.chunk: 0}), work.at({loop.chunk: 1})
    chunks = -(-loop.count // loop.step)
    total = Work(*(chunks * part + loop.count * (first - part) for part, first in zip(fixed, one)))
    copied = sum(math.prod(result.shape) * result.dtype.itemsize * (1 + bool(result.tokens)) for result in loop.results)
    return total._replace(moved=total.moved + copied)


def _chunk_bytes(loop: Loop, sizes: Sizes) -> int:
    """The most memory that a chunk takes."""
    return sum(_memory(_describe(loop.region), {loop.chunk: min(loop.step, evaluate(loop.count, sizes))})[1:])


def _memory(body: _Body, sizes: Sizes) -> tuple[tuple[Footprint | None, ...], int, int]:
    """Follow the ops as Python runs them: a block dies with the last name that refers to it."""
    Block = tuple[int, int]  # the op that made it, and which of its results it is
    blocks: list[list[Block]] = []
    for index, op in enumerate(body.ops):
        if (same := op.overwrites if op.view_of is None else op.view_of) is not None:
            blocks.append(blocks[same])
        elif op.item is not None:
            blocks.append(blocks[op.sources[0]][op.item : op.item + 1])
        else:
            blocks.append([(index, position) for position in range(len(op.results))])

    def nbytes(block: Block) -> int:
        op = body.ops[block[0]]
        tensor = op.results[block[1]]
        return evaluate(tensor.nbytes, sizes) if tensor and op.target is not None else 0

    dies: dict[Block, int] = {}
    for index, op in enumerate(body.ops):
        dies |= {block: index for holder in (index, *op.sources) for block in blocks[holder]}
    returned = [None if result is None else blocks[result][0] for result in body.results]
    dies |= {block: len(body.ops) for block in returned if block}
    gradients = {block for block, is_gradient in zip(returned, body.gradients) if is_gradient}

    changes = [[0, 0] for _ in range(len(body.ops) + 2)]
    for block, last in dies.items():
        size = nbytes(block)
        changes[block[0]][block not in gradients] += size
        changes[last + 1][block not in gradients] -= size
    for index, op in enumerate(body.ops):
        if op.target is in_chunks:
            changes[index][1] += (size := _chunk_bytes(op.arguments, sizes))
            changes[index + 1][1] -= size
        elif times := rule_for(op.target).scratch:
            changes[index][1] += (size := times * sum(map(nbytes, blocks[index])))
            changes[index + 1][1] -= size
    live = peak = (0, 0)
    for change in changes:
        live = live[0] + change[0], live[1] + change[1]
        peak = max(peak, live, key=sum)
    footprints = tuple(
        block and (Footprint(block[0]) if body.ops[block[0]].target is None else Footprint(None, block, nbytes(block)))
        for block in returned
    )
    return footprints, *peak
