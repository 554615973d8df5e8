"""Chooses the weights to split, and how.

Weights are split in *groups*. A group's first products are split by output, every op after them runs on a member's
own part, and its last products are split by input and leave a partial sum. Attention is such a group, and so is an MLP.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Collection, Iterator

import sympy
from torch import Tensor, fx

from ...ir.aten import Trace, is_number, origin_of
from ...ir.cuts import Cut, Segment, Split, joined
from ...ir.plan import WeightSplits
from ...ir.values import Role, Size
from ..factors import OperandKey
from ..rules import factors_of, rule_for
from ..tokens import maker_of, shape_of
from .calls import SplitCall, Unsplittable, follow, follow_operands, operands_read, readers_of, results_held, slicing_of
from .vocabulary import in_runs, vocabularies, vocabulary_tables

#: A pair of products around a narrower waist than this, as in an adapter, has too little work to pay for its sum.
_WIDEST_PER_WAIST = 8


Group = dict[fx.Node, Split]  # by placeholder


def choose_splits(trace: Trace, members: int) -> WeightSplits:
    """Find the groups of a model's forward. Where two want one weight, take the one that saves a member more.

    The embedding and the head are split by vocabulary.
    """
    finder = _GroupFinder(trace.graph, members)
    groups = [group for product in reversed(finder.products) for group in finder.groups_ending_at(product)]
    chosen: Group = {}
    for group in sorted(groups, key=_elements_saved, reverse=True):
        if all(chosen.get(weight, split) == split for weight, split in group.items()):
            chosen |= group
    tables = vocabulary_tables(trace.graph, members)
    for group in (tables, *finder.heads_over(vocabularies(trace.graph, tables))):
        if all(chosen.get(weight, split) == split for weight, split in group.items()):
            chosen |= group
    reasons = {
        weight.meta["value"].name: finder.why_whole(product)
        for product in finder.products
        for weight in sorted(finder.weights_of(product) - chosen.keys())
        if len(shape_of(weight)) > 1
    }
    return WeightSplits({weight.meta["value"].name: split for weight, split in chosen.items()}, reasons)


def _elements_saved(group: Group) -> int:
    """How many elements fewer the fullest member holds."""
    return sum(
        math.prod(shape_of(weight)) // cut.size * (cut.size - cut.local_size(0)) for weight, (_, cut) in group.items()
    )


class _GroupFinder:
    def __init__(self, graph: fx.Graph, members: int) -> None:
        self.members = members
        #: For each tensor that is made of weights without any input, those weights.
        self.made_of: dict[fx.Node, set[fx.Node]] = {}
        self.products: list[fx.Node] = []  # of a weight and an activation
        activations: set[fx.Node] = set()
        for node in graph.nodes:
            if node.op == "placeholder":
                if node.meta["value"].role is Role.WEIGHT:
                    self.made_of[node] = {node}
                elif node.meta["value"].role is Role.INPUT:
                    activations.add(node)
            elif _is_forward(node) and not is_number(node):
                weights = self.weights_of(node)
                if not activations.isdisjoint(node.all_input_nodes):
                    activations.add(node)
                    if weights and rule_for(node.target).product and isinstance(node.meta["val"], Tensor):
                        self.products.append(node)
                elif weights:
                    self.made_of[node] = weights

    def weights_of(self, call: fx.Node) -> set[fx.Node]:
        return {weight for source in call.all_input_nodes for weight in self.made_of.get(source, ())}

    def groups_ending_at(self, product: fx.Node) -> Iterator[Group]:
        """Yield a group for each way to split a product by input that earlier products can supply."""
        for key, dim, size in self._summed_dimensions(product, _WIDEST_PER_WAIST):
            for cut in _cuts_of(size, self.members):
                if group := self._group(product, follow(product, key, Split(dim, cut))):
                    yield group

    def heads_over(self, sizes: Collection[Size]) -> Iterator[Group]:
        """Yield the weights of each product that widens its input to one of these sizes."""
        for product in self.products:
            *others, width = shape_of(product)
            inner = [size for _, _, size in self._summed_dimensions(product, waist=math.inf)]
            if width in sizes and width >= self.members and inner and width > max(inner):
                with contextlib.suppress(Unsplittable):
                    found, group = follow(product, 0, Split(len(others), in_runs(width, self.members))), Group()
                    for key, operand in operands_read(product).items():
                        if operand in self.made_of and isinstance(held := found.operands.get(key), Split):
                            self._claim(operand, held, group)
                    yield group

    def _summed_dimensions(self, product: fx.Node, waist: float) -> list[tuple[OperandKey, int, int]]:
        """The dimension of its weight that a product sums over, unless the result is over `waist` times as wide."""
        factors, operands = factors_of(product), operands_read(product)
        if factors is None or not factors.summed or not isinstance(width := shape_of(product)[-1], int):
            return []
        return [
            (key, dim, size)
            for key, dims in factors.operands.items()
            for dim, size in enumerate(shape_of(operands[key]))
            if operands[key] in self.made_of and factors.summed.intersection(dims[dim])
            if isinstance(size, int) and size * waist >= width
        ]

    def why_whole(self, product: fx.Node) -> str:
        """Say what stands in the way of splitting a product by output, and so in that of any group with it."""
        if factors_of(product) is None:
            return f"no rule says how to split {product.target}"
        *others, width = shape_of(product)
        if not isinstance(width, int) or width < self.members:
            return f"its {width} outputs cannot be shared out among {self.members} ranks"
        try:
            self._spread({product: follow(product, 0, Split(len(others), _cuts_of(width, self.members)[0]))})
        except Unsplittable as error:
            return f"no split product supplies its input, and if it were split by output, {error}"
        return "it pairs with no other product that can be split"

    def _group(self, last: fx.Node, wanted: SplitCall) -> Group | None:
        """Split as many as possible of the first products that lead to a last one."""
        firsts = self._first_products(last, wanted)
        while firsts:
            try:
                group, calls = self._spread(firsts)
            except _Blocked as blocked:
                firsts = {product: found for product, found in firsts.items() if product not in blocked.firsts}
            else:
                return group if last in calls else None
        return None

    def _first_products(self, last: fx.Node, wanted: SplitCall) -> dict[fx.Node, SplitCall]:
        """Go back from a product, to those whose split by output would give it its operand as it wants it.

        There are none if one of them reads what another makes. That is a residual stream, which stays whole.
        """
        demands = _Demands(self.made_of)
        demands.ask(last, wanted)
        firsts: dict[fx.Node, SplitCall] = {}
        feeding: set[fx.Node] = set()  # what the products found so far are computed from
        call = last
        while demands and (call := call.prev).op != "root":
            if call in feeding:
                feeding.update(call.all_input_nodes)
            if (found := demands.answer(call)) is None:
                continue
            operands = operands_read(call)
            if rule_for(call.target).product and all(operands[key] in self.made_of for key in found.operands):
                if call in feeding:
                    return {}
                firsts[call] = found
                feeding.update(call.all_input_nodes)
            else:
                demands.ask(call, found)
        return firsts

    def _spread(self, firsts: dict[fx.Node, SplitCall]) -> tuple[Group, set[fx.Node]]:
        """Go forward from split products until only sums are left. Return the weights and the calls on the way."""
        group: Group = {}
        splits: dict[fx.Node, Split] = {}
        sources = {product: {product} for product in firsts}  # for each call, the first products that lead to it
        pending = set(firsts)
        summed: set[fx.Node] = set()  # the last products, and what is computed from them
        call = min(firsts).prev
        while pending:
            call = call.next
            if not summed.isdisjoint(call.all_input_nodes):
                summed.add(call)
            if call not in pending:
                continue
            pending.remove(call)
            if call in summed:
                raise _Blocked("it would split the residual stream", sources[call])
            operands = operands_read(call)
            known = {key: splits[operand] for key, operand in operands.items() if operand in splits}
            try:
                found = follow_operands(call, known) if known else firsts[call]
                for key, held in found.operands.items():
                    if operands[key] in self.made_of and isinstance(held, Split):
                        self._claim(operands[key], held, group)
            except Unsplittable as error:
                raise _Blocked(str(error), sources[call]) from None
            for tensor, held in results_held(call, found).items():
                if isinstance(held, Split):
                    splits[tensor] = held
                    for reader in filter(_is_forward, readers_of(tensor)):
                        sources.setdefault(reader, set()).update(sources[call])
                        pending.add(reader)
                elif rule_for(call.target).product:
                    summed.add(call)
        return group, set(sources)

    def _claim(self, tensor: fx.Node, split: Split, group: Group) -> None:
        """Add the weights behind a tensor to a group. Where they cannot follow, a member slices the whole tensor."""
        if tensor.op == "placeholder":
            if group.setdefault(tensor, split) != split:
                raise Unsplittable(f"{tensor.meta['value'].name} would have to be split in two ways")
            return
        call, position = maker_of(tensor)
        try:
            found = follow(call, position, split)
        except Unsplittable:
            return
        operands = operands_read(call)
        for key, held in found.operands.items():
            if operands.get(key) in self.made_of and isinstance(held, Split):
                self._claim(operands[key], held, group)


class _Blocked(Unsplittable):
    """Raised if the results of some first products reach a call that needs them whole."""

    def __init__(self, reason: str, firsts: set[fx.Node]) -> None:
        super().__init__(reason)
        self.firsts = firsts


class _Demands:
    """The splits in which later calls want the results of earlier ones. The first to ask decides."""

    def __init__(self, weights: dict[fx.Node, set[fx.Node]]) -> None:
        self._weights = weights
        self._splits: dict[fx.Node, dict[int, Split]] = collections.defaultdict(dict)
        #: For a result of which slices are wanted, those of each dimension.
        self._slices: dict[fx.Node, dict[tuple[int, int, int], dict[range, Cut]]] = collections.defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self._splits or self._slices)

    def ask(self, call: fx.Node, found: SplitCall) -> None:
        """Note how a call wants its activations."""
        operands = operands_read(call)
        for key, held in found.operands.items():
            if isinstance(held, Split) and key in operands and operands[key] not in self._weights:
                maker, position = maker_of(operands[key])
                self._splits[maker].setdefault(position, held)

    def answer(self, call: fx.Node) -> SplitCall | None:
        """Return how a call can make what is wanted of it. None if it cannot, or nothing is."""
        wanted = self._splits.pop(call, {})
        for (position, dim, size), parts in self._slices.pop(call, {}).items():
            if cut := joined(parts, size):
                wanted.setdefault(position, Split(dim, cut))
        if not wanted or call.op != "call_function":
            return None
        (position, split), *_ = wanted.items()
        slicing = slicing_of(call)
        if slicing and slicing.dim == split.dim and isinstance(slicing.whole, OperandKey):
            # The operand's cut is known only once all its slices have been seen.
            maker, index = maker_of(operands_read(call)[slicing.whole])
            parts = self._slices[maker].setdefault((index, slicing.dim, slicing.size), {})
            parts |= {slicing.parts[slot]: each.cut for slot, each in wanted.items() if each.dim == slicing.dim}
            return None
        try:
            return follow(call, position, split)
        except Unsplittable:
            return None


def _cuts_of(size: int, members: int) -> list[Cut]:
    """Each way to share out a dimension in units of equal size, since only the ops on it know the size of a head."""
    counts = [units for units in reversed(sympy.divisors(size)) if units >= members]
    return list(dict.fromkeys(Cut.of([Segment(1, units, size // units)], members) for units in counts))


def _is_forward(node: fx.Node) -> bool:
    return node.op == "call_function" and not (origin_of(node).backward or origin_of(node).routed)
