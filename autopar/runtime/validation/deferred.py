"""Lets eager code run where its widest tensors would not fit: it computes them in chunks, as it reduces them.

The model's own code and autograd say what is computed. Only the cutting into chunks is shared with the plan.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...analysis.rules import rule_for
from ...analysis.tokens import FILLS, PRODUCTS
from ...ir import Region, Role
from ...ir.aten import Chunked, Origin
from ...ir.values import describe
from ...torch_compat.operators import schema_of
from ...torch_compat.tensors import Wrapper, pytree, version_of
from ...torch_compat.tracing import FakeMode, OperatorMode
from ..regions import Regions
from ..sharded.calls import OperatorCall, replace, tensors_in
from ..sharded.calls import describe as describe_operator
from .sketches import unobserved


@dataclass(eq=False)
class _Call:
    """An op that has not run. Its operands are plain tensors, or deferred ones."""

    func: Any
    args: Any
    kwargs: dict[str, Any]
    fake: Any
    versions: list[int]


class Deferred(Wrapper):
    """A wide tensor, of which only the way to compute it exists."""

    deferring: Deferring
    call: _Call
    position: int | None  # among several results

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(tensor for tensor in tensors_in((*args, *(kwargs or {}).values())) if isinstance(tensor, cls))
        return first.deferring.apply(func, args, kwargs or {})

    @property
    def fake(self) -> Any:
        return self.call.fake if self.position is None else self.call.fake[self.position]

    def whole(self) -> Tensor:
        result = self.deferring.compute(self.call)
        return result if self.position is None else result[self.position]


def computed(tensor: Any) -> Any:
    """A tensor with its values."""
    return tensor.whole() if isinstance(tensor, Deferred) else tensor


class Deferring(OperatorMode):
    """Defers the products that are as wide as a plan's `chunked` ones, and the ops that keep their results wide.

    `in_chunks(graph, step)` rewrites a graph of such ops, as far as it can.
    """

    def __init__(
        self, chunked: Sequence[Chunked], in_chunks: Callable[[fx.Graph, int], None], regions: Regions
    ) -> None:
        super().__init__()
        self._steps, self._in_chunks, self._regions = {each.width: each.step for each in chunked}, in_chunks, regions
        self._mode = FakeMode(None)
        self._known: dict[str, Region] = {}  # equal layers give equal graphs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Deferred for kind in types if kind is not Tensor):
            return NotImplemented
        if Deferred in types or self._starts(func, args):
            return self.apply(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _starts(self, func: Any, args: Sequence[Any]) -> bool:
        """Whether an op makes a wide tensor from none."""
        if func in PRODUCTS:
            (*_, rows, inner), width = args[-2].shape, args[-1].shape[1]
            return bool(inner < width and rows > self._steps.get(width, rows))
        if func is torch.ops.aten.div.Scalar and args[0].stride()[-1:] == (0,):  # the backward of a mean
            shape = args[0].shape
        else:
            shape = torch.Size(args[isinstance(args[0], Tensor)] if func in FILLS else ())
        return bool(shape) and shape[-1] in self._steps and shape[:-1].numel() > self._steps[shape[-1]]

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()))
        wide = [tensor for tensor in operands if isinstance(tensor, Deferred)]
        rule, whole = rule_for(func), OperatorCall(describe_operator(func), args, kwargs)
        if func is torch.ops.aten.detach.default:
            return self._wrap(args[0].call, args[0].position)
        if any(isinstance(tensor, Deferred) for tensor in whole.written()):
            raise NotImplementedError("a deferred tensor cannot be written")
        if not (rule.einsum or func in FILLS) or schema_of(func).is_mutable or whole.op.draws:
            return whole.run(computed)
        with unobserved(torch.device("cpu")), self._mode:
            fakes, options = pytree.tree_map_only(Tensor, self._fake, (args, kwargs))
            call = _Call(func, args, kwargs, func(*fakes, **options), list(map(_version, operands)))
        size = sum(fake.numel() for fake in tensors_in([call.fake]))
        if wide and not func.is_view and (rule.product or 4 * size < max(tensor.numel() for tensor in wide)):
            return self.compute(call)
        if isinstance(call.fake, Tensor):
            return self._wrap(call, None)
        return [self._wrap(call, position) for position in range(len(call.fake))]

    def _fake(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Deferred):
            return tensor.fake
        with self._mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def _wrap(self, call: _Call, position: int | None) -> Deferred:
        fake = call.fake if position is None else call.fake[position]
        tensor: Deferred = Deferred.typed(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        tensor.deferring, tensor.call, tensor.position = self, call, position
        return tensor

    def compute(self, call: _Call) -> Any:
        """Run a call and all that it needs."""
        with unobserved(tensors_in([call.fake])[0].device):
            recording = _Recording(self._fake)
            node = recording.add(call)
            count = None if isinstance(call.fake, Tensor) else len(call.fake)
            results = [node] if count is None else [recording.item(node, position) for position in range(count)]
            graph, operands = recording.graph, list(recording.operands.values())
            graph.output(tuple(results))
            key = f"{graph} {[(each.shape, each.stride(), each.dtype) for each in operands]}"
            if key not in self._known:
                self._in_chunks(graph, min(self._steps.values()))
                given = tuple(node.meta["value"] for node in graph.find_nodes(op="placeholder"))
                made = tuple(describe(Role.ACTIVATION, node.name, node.meta["val"]) for node in results)
                self._known[key] = Region("deferred", given, made, graph)
            found = self._regions.run(self._known[key], operands, None)
        return found[0] if count is None else found


def _version(tensor: Tensor) -> int:
    return 0 if isinstance(tensor, Deferred) or tensor.is_inference() else version_of(tensor)


class _Recording:
    """The graph of a deferred call and those before it."""

    def __init__(self, fake_of: Callable[[Tensor], Any]) -> None:
        self.graph, self._fake_of = fx.Graph(), fake_of
        self.operands: dict[fx.Node, Tensor] = {}
        self._nodes: dict[object, fx.Node] = {}

    def add(self, call: _Call) -> fx.Node:
        if call not in self._nodes:
            if call.versions != list(map(_version, tensors_in((*call.args, *call.kwargs.values())))):
                raise NotImplementedError("an operand of a deferred tensor was written")
            args, kwargs = replace(call.args, self._node), {k: replace(v, self._node) for k, v in call.kwargs.items()}
            self._nodes[call] = self._typed(self.graph.call_function(call.func, args, kwargs), call.fake)
        return self._nodes[call]

    def item(self, node: fx.Node, position: int) -> fx.Node:
        if (node, position) not in self._nodes:
            item = self.graph.call_function(operator.getitem, (node, position))
            self._nodes[node, position] = self._typed(item, node.meta["val"][position])
        return self._nodes[node, position]

    def _node(self, tensor: Tensor) -> fx.Node:
        if isinstance(tensor, Deferred):
            node = self.add(tensor.call)
            return node if tensor.position is None else self.item(node, tensor.position)
        last = next(reversed(self.operands), None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self.graph.placeholder(f"operand_{len(self.operands)}")
        node.meta.update(val=self._fake_of(tensor), value=describe(Role.ACTIVATION, node.name, tensor))
        self.operands[node] = tensor
        return node

    @staticmethod
    def _typed(node: fx.Node, fake: Any) -> fx.Node:
        node.meta.update(val=fake, origin=Origin("", 0, ""))
        return node
