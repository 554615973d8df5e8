"""Chooses by cost the ops that backward runs again."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
from torch import Tensor, fx

from ....analysis.rules import is_foreign, rule_for
from ....analysis.tokens import maker_of
from ....cost.hardware import default_hardware
from ....cost.regions import op_work
from ....cost.saving import Activation, Computation, Option, Problem, cheapest, options
from ....ir import Plan, Role
from ....ir.aten import OPAQUE, Recomputed, is_random, origin_of, owner, viewed
from ....ir.outline import weights_shown
from ....ir.values import Size, evaluate, size_of
from ..snapshots import exposed_memory

#: Without a limit on memory, recomputation may add this share to the modelled time of a layer.
NEARLY_FREE = 0.02
#: And it leaves alone a layer that keeps fewer bytes than this.
LEAST_BYTES = 2**20


class Chooser:
    """Weighs the time of a trace's ops against the memory of their results, at the example's sizes."""

    def __init__(self, plan: Plan, is_repeatable: Callable[[fx.Node], bool]) -> None:
        assert plan.trace
        self.needed, self.is_repeatable = plan.thrift.recomputed, is_repeatable
        self.sizes, self.hardware = plan.trace.example_sizes, plan.hardware or default_hardware()
        self.exposed = exposed_memory(plan.trace)
        #: The operands of which backward must read a copy.
        self.copied: set[fx.Node] = set()
        self._bytes: dict[int, int] = {}  # by the id of a fake result, which equal layers share
        self._times: dict[tuple[Any, ...], int] = {}

    def choose(self, layers: Sequence[Sequence[fx.Node]]) -> tuple[set[fx.Node], Recomputed]:
        """Return the calls to run again, among the nodes of each layer's forward and backward."""
        found: list[tuple[list[fx.Node], Sequence[Option]]] = []
        for nodes in layers if self.needed != 0 else ():
            wanted = {owner(source): None for node in nodes if _takes_copies(node) for source in node.all_input_nodes}
            if self.needed is None and sum(map(self.nbytes, filter(_is_activation, wanted))) < LEAST_BYTES:
                continue
            calls, problem = self.problem(set(nodes), wanted)
            choices = options(problem)
            if self.needed is None:
                budget = NEARLY_FREE * sum(map(self.nanoseconds, nodes))
                choices = tuple(option for option in choices if option.nanoseconds <= budget)
            found.append((calls, choices))
        most = sum(choices[-1].nbytes for _, choices in found)
        picked = cheapest([choices for _, choices in found], most if self.needed is None else self.needed)
        chosen = {calls[position] for (calls, _), option in zip(found, picked) for position in option.computations}
        return chosen, Recomputed(sum(option.nbytes for option in picked), most)

    def problem(self, layer: set[fx.Node], read: Collection[fx.Node]) -> tuple[list[fx.Node], Problem]:
        """Describe a layer whose backward reads this memory. Returns its calls too, by position."""
        tensors = {node: position for position, node in enumerate(filter(_is_activation, read))}
        count, todo, calls = len(tensors), list(tensors), dict[fx.Node, int]()
        computations, activations = list[Computation](), list[Activation]()
        for tensor in todo:  # it grows
            call, is_own = maker_of(tensor)[0], self.is_own(tensor, layer)
            if is_own and call not in calls and (operands := self.operands(call, layer, read)) is not None:
                reads, extras = operands
                for source in (source for source in reads if source not in tensors):
                    tensors[source] = len(tensors)
                    todo.append(source)
                calls[call] = len(calls)
                computations.append(self.computation(call, layer, [tensors[source] for source in reads], extras))
            maker = calls.get(call) if is_own else None
            activations.append(Activation(maker, self.nbytes(tensor) * is_own, tensors[tensor] < count))
        return list(calls), Problem(tuple(computations), tuple(activations))

    def computation(self, call: fx.Node, layer: set[fx.Node], reads: list[int], extras: list[fx.Node]) -> Computation:
        nbytes = sum(map(self.nbytes, extras))
        seconds = len(extras) * self.hardware.op_seconds + 2 * nbytes / self.hardware.memory_bandwidth
        # What a custom op costs is unknown, so it counts as all the rest of its layer.
        own = sum(map(self.nanoseconds, layer)) if is_foreign(call.target) else self.nanoseconds(call)
        return Computation(own + round(seconds * 1e9), tuple(reads), nbytes)

    def is_own(self, tensor: fx.Node, layer: set[fx.Node]) -> bool:
        """Whether no other layer's backward reads a tensor's memory, so that it is kept only if this layer keeps it."""
        for user in tensor.users:
            if user.op == "output" or not (origin_of(user).backward or viewed(user) is tensor):
                continue
            if origin_of(user).backward and not (user in layer and _takes_copies(user)):
                return False
            if not origin_of(user).backward and not self.is_own(user, layer if user in layer else set()):
                return False
        return True

    def operands(
        self, call: fx.Node, layer: set[fx.Node], read: Collection[fx.Node]
    ) -> tuple[list[fx.Node], list[fx.Node]] | None:
        """The activations that a call reads, and what else backward would need for it. None if it cannot run there.

        By default backward reads copies of weights, inputs and outputs, so that an edit of those acts as in eager code.
        """
        if call not in layer or not self.is_repeatable(call) or not self.is_eligible(call):
            return None
        reads, extras = dict[fx.Node, None](), []
        for source in call.all_input_nodes:
            memory, is_weight = owner(source), bool(weights_shown(source))
            if not isinstance(fake := source.meta["val"], Tensor):
                if source.target is operator.getitem:  # a number among a kernel's results
                    return None
            elif not (is_weight or memory in self.exposed):
                reads[memory] = None
            elif self.needed and (is_weight or (memory in read and _is_input(memory))):
                extras += [source] * (memory not in read)
            elif fake.is_contiguous():  # or else its copy might have other strides
                self.copied.add(source)
                extras.append(source)
            else:
                return None
        return list(reads), extras

    def is_eligible(self, call: fx.Node) -> bool:
        rule = rule_for(call.target)
        if self.needed is None and (rule.product or is_random(call) or is_foreign(call.target) or not rule.einsum):
            return False
        return not rule.unordered

    def nbytes(self, tensor: fx.Node) -> int:
        if id(fake := tensor.meta["val"]) not in self._bytes:
            size = math.prod(map(size_of, fake.shape)) * fake.itemsize if isinstance(fake, Tensor) else 0
            self._bytes[id(fake)] = self.at_example(size)
        return self._bytes[id(fake)]

    def nanoseconds(self, node: fx.Node) -> int:
        key = node.target, *(id(each.meta["val"]) for each in (node, *node.all_input_nodes))
        if key not in self._times:
            work = op_work(node)
            self._times[key] = round(1e9 * type(work)(*map(self.at_example, work)).seconds(self.hardware))
        return self._times[key]

    def at_example(self, size: Size) -> int:
        """A size that depends on a tensor's values counts as nothing."""
        known = isinstance(size, int) or sympy.sympify(size).free_symbols <= self.sizes.keys()
        return evaluate(size, self.sizes) if known else 0


def _takes_copies(node: fx.Node) -> bool:
    """Whether a node can read what backward has computed again. Eager code keeps its operands by itself."""
    return origin_of(node).backward and node.target is not OPAQUE


def _is_activation(memory: fx.Node) -> bool:
    return memory.op == "call_function" and not origin_of(memory).backward and not weights_shown(memory)


def _is_input(memory: fx.Node) -> bool:
    return memory.op == "placeholder" and memory.meta["value"].role is Role.INPUT
