"""Works out which calls of a joint graph the members of a context group run on their own positions.

Any answer gives the right result: where a call cannot run on parts, it gets its operands whole.
"""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from collections.abc import Iterable, Mapping

from torch import fx

from ...ir.aten import is_number, origin_of, owner, results_of
from ...ir.deals import Deal, Dealt
from ...ir.placement import Partial
from ...ir.routing import ROUTING
from ...ir.values import Role, Size
from ..einsums import ratio
from ..linearity import is_linear_in
from ..rows import from_inputs_alone
from ..splitting.between import by_first_member, by_token, read_by_strides
from ..splitting.calls import Held, SplitCall, Unsplittable, operands_read, readers_of, results_held
from ..splitting.placements import is_linear_in_terms, leads_to_a_sum, moves_elements, on_terms
from ..tokens import FILLS, SUMS, Slot, maker_of, shape_of
from .calls import follow_positions, is_attention
from .seeds import Seed, inputs_by_position, written_out_attention


class SequencePlacements:
    """How each tensor is made and how each call wants it.

    From attention and from the inputs, positions are followed through the calls in both directions.
    """

    def __init__(self, graph: fx.Graph, members: int, attention: Mapping[fx.Node, SplitCall]) -> None:
        """`attention` says how the calls run that exchange their operands by themselves."""
        #: The tensors that are not whole on every member, and the calls that do not run on whole tensors.
        self.held: dict[fx.Node, Held] = {}
        self.calls: dict[fx.Node, SplitCall] = dict(attention)
        #: The calls that need nothing from other members. Each runs in every way in which its result is wanted.
        self.free = from_inputs_alone(graph) | {node for node in graph.nodes if node.target in FILLS}
        self.ways: dict[fx.Node, dict[Dealt, SplitCall]] = collections.defaultdict(dict)
        #: Why a call cannot run on parts.
        self.reasons: dict[fx.Node, str] = {}
        self._calls = [node for node in graph.nodes if node.op == "call_function" and _makes_tensors(node)]
        # Eager code may write a buffer, so each reader takes its part anew.
        self._whole = read_by_strides(graph) | {node for node in self._calls if views_state(node)}
        scores, inputs = (
            list(written_out_attention(graph, members)),
            list(inputs_by_position(graph, self.free, members)),
        )
        self.has_sequence = bool(scores or inputs) or any(map(is_attention, self._calls))
        self._spread([*scores, *(seed for call in attention for seed in self._neighbours(call, None))])
        self._spread(inputs)
        for call in (call for call in self._calls if call.target in ROUTING):  # or all would send every token
            self._spread([Seed(call, 0, Dealt(0, Deal.of(shape_of(call.all_input_nodes[0])[0], members)))])
        self._gather_before_repeating()
        self._place_the_rest(graph)
        self._remake_free_calls()

    def _spread(self, seeds: Iterable[Seed]) -> None:
        """Follow positions as far as they go. The first to ask decides, and scores ask first: they have them twice."""
        scores, others = collections.deque[Seed](), collections.deque[Seed]()
        for seed in seeds:
            (others if seed.keys is None else scores).append(seed)
        while scores or others:
            call, slot, dealt, keys = (scores or others).popleft()
            if call.op != "call_function" or call in self.calls or call in self.free or call in self._whole:
                continue
            try:
                found = self._follow(call, slot, dealt)
            except Unsplittable as reason:
                self.reasons.setdefault(call, str(reason))
                continue
            self.calls |= found
            for seed in (seed for each in found for seed in self._neighbours(each, keys)):
                (others if seed.keys is None else scores).append(seed)

    @staticmethod
    def _follow(call: fx.Node, slot: Slot, dealt: Dealt) -> dict[fx.Node, SplitCall]:
        """All ops of routing with the same picks must have the same tokens."""
        if call.target not in ROUTING:
            return {call: follow_positions(call, slot, dealt)}
        if dealt.dim:
            raise Unsplittable("the experts mix positions")
        return {each: by_token(each, dealt) for each in call.all_input_nodes[0].users if each.target in ROUTING}

    def _neighbours(self, call: fx.Node, keys: Size | None) -> Iterable[Seed]:
        def keys_in(tensor: fx.Node, dealt: Dealt) -> Size | None:
            others = [size for dim, size in enumerate(shape_of(tensor)) if dim != dealt.dim]
            return keys if keys in others[-1:] else None

        found, operands = self.calls[call], operands_read(call)
        for key, held in found.operands.items():
            if isinstance(held, Dealt):
                yield Seed(*maker_of(operands[key]), held, keys_in(operands[key], held))
        for tensor, held in results_held(call, found).items():
            for reader in readers_of(tensor) if isinstance(held, Dealt) else ():
                for key, operand in operands_read(reader).items() if reader.op != "output" else ():
                    if operand is tensor and isinstance(held, Dealt):
                        yield Seed(reader, key, held, keys_in(tensor, held))

    def _gather_before_repeating(self) -> None:
        """Run on whole tensors what only moves or repeats elements for readers that need them whole."""
        for call in reversed(self._calls):
            if call in self.calls and moves_elements(call) and not self._has_dealt_reader(call):
                sizes = (math.prod(shape_of(each)) for each in (call, call.all_input_nodes[0]))
                if ratio(*sizes).is_integer and call.meta["val"].dtype == call.all_input_nodes[0].meta["val"].dtype:
                    del self.calls[call]

    def _has_dealt_reader(self, tensor: fx.Node) -> bool:
        return any(
            operands_read(reader)[key] is tensor
            for reader in readers_of(tensor)
            for key in (self.calls[reader].operands if reader in self.calls else ())
        )

    def _place_the_rest(self, graph: fx.Graph) -> None:
        """Put off completing a sum if it only leads to gradients of weights, or if it shrinks first."""
        to_gradients, shrinking = self._leading_to_gradients(graph), set[fx.Node]()
        for call in self._calls:
            operands = operands_read(call)
            terms = {key: operand for key, operand in operands.items() if self.held.get(operand) == Partial()}
            if terms and origin_of(call).backward and len(operands) == 1 and _shrinks(call, shrinking):
                shrinking.update([call] * moves_elements(call))
                self.calls[call] = on_terms(call)
            elif terms and call in to_gradients and is_linear_in_terms(call):
                self.calls[call] = on_terms(call)
            elif terms and call in to_gradients and is_linear_in(call, set(terms.values()), ()):
                self.calls[call] = SplitCall(dict.fromkeys(terms, Partial()), {0: Partial()})
            elif call not in self.calls and (found := by_first_member(call)):
                self.calls[call] = found
            if call in self.calls:
                self.held |= results_held(call, self.calls[call])

    def _leading_to_gradients(self, graph: fx.Graph) -> set[fx.Node]:
        """The calls on whole tensors whose one result is read for nothing but gradients of weights."""
        found, returned = (
            set[fx.Node](),
            {node for key, node in results_of(graph).items() if key.role is not Role.GRADIENT},
        )
        for call in reversed(self._calls):
            is_plain = (
                call not in self.calls and call not in returned and not isinstance(call.meta["val"], list | tuple)
            )
            if is_plain and call.users and all(reader.op == "output" or reader in found for reader in readers_of(call)):
                found.add(call)
        return found

    def _remake_free_calls(self) -> None:
        """Compute a part of a mask, say, from parts of its operands, so that the whole is never made."""
        for call in reversed(self._calls):
            operands = operands_read(call)
            for found in [self.calls[call]] if call in self.calls else list(self.ways.get(call, {}).values()):
                for key, held in found.operands.items():
                    source = operands[key]
                    is_free = source in self.free and source.op == "call_function" and source not in self._whole
                    if is_free and isinstance(held, Dealt) and maker_of(source)[0] is source:
                        with contextlib.suppress(Unsplittable):
                            self.ways[source][held] = self.ways[source].get(held) or follow_positions(source, 0, held)

    def mixing(self) -> dict[fx.Node, str]:
        """Return the calls of forward that cannot run on parts, although some operand is dealt, and why."""
        return {
            call: reason
            for call, reason in sorted(self.reasons.items())
            if not (call in self.calls and self.calls[call].operands) and not origin_of(call).backward
            if any(
                isinstance(self.held.get(_before_moves(source, self.held)), Dealt)
                for source in operands_read(call).values()
            )
        }


def views_state(node: fx.Node) -> bool:
    memory = owner(node)
    return memory.op == "placeholder" and memory.meta["value"].role is Role.STATE


def _makes_tensors(call: fx.Node) -> bool:
    return call.target is not operator.getitem and not is_number(call)


def _shrinks(call: fx.Node, shrinking: set[fx.Node]) -> bool:
    """Whether a call is among the views and the sum that make the gradient of a repeated key head."""
    return leads_to_a_sum(call) or (call.target in SUMS and call.all_input_nodes[0] in shrinking)


def _before_moves(tensor: fx.Node, held: Mapping[fx.Node, Held]) -> fx.Node:
    while tensor not in held and tensor.op == "call_function" and moves_elements(tensor):
        tensor = tensor.all_input_nodes[0]
    return tensor
