"""Moves to the experts what one layer computes on its sorted pairs, in forward and in backward.

There, every tensor has a row for each pair that has arrived. Sorting those and putting them back in order are then no
ops at all. If the sorting cannot be proved, only the products move, with the calls between them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from ...analysis.experts.indices import Meaning, RowAccess, Sorting, access_of, is_reshape
from ...analysis.experts.pairs import SORTED, UNSORTED, Pairs, Unroutable, follow_pairs, is_constant, sums_picks
from ...analysis.experts.products import before_products, offsets_of, pairs_in, product_slots, suits_kernel
from ...analysis.factors import Signature
from ...analysis.linearity import is_zero
from ...analysis.rules import reads_only_type, reads_values
from ...analysis.tokens import FILLS, Slot, maker_of, shape_of, tensors_of
from ...ir.aten import arguments, aten, completed_output, has_effect, is_number, origin_of, passed_arguments
from ...ir.cuts import Split, plain
from ...ir.values import Size, size_of
from ...kernels.products import GROUPED_MM
from ..layers.parts import Shape
from .parts import SHAPES, WHOLE, RowBuilder
from .ways import Ways


class Mover:
    """Adds one layer's new nodes beside the old ones, which stay as they are until `replacements` are made."""

    def __init__(self, builder: RowBuilder, products: Sequence[fx.Node], sorting: Sorting | None) -> None:
        self._builder, self._products, self.sorting = builder, set(products), sorting
        self._pairs = pairs_in(products[0])
        if sorting and self._pairs != plain(sorting.tokens * sorting.picks):
            raise Unroutable("it has other rows than the pairs")
        self._ways = Ways(builder, offsets_of(products[0]), self._pairs, sorting)
        self._between = set() if sorting else before_products(products, self._pairs)
        self._local: dict[fx.Node, tuple[Pairs, fx.Node]] = {}  # by the old tensor
        self._arrived: dict[fx.Node, fx.Node] = {}  # the rows of tensors by token
        self._sorts: set[fx.Node] = set()
        #: The old calls that new ones stand for, and what their readers are to read.
        self.settled: set[fx.Node] = set()
        self.replacements: dict[fx.Node, fx.Node] = {}
        #: The old tensors with a matrix for each expert.
        self.by_expert: dict[fx.Node, Split] = {}

    def write(self, nodes: Sequence[fx.Node]) -> None:
        """Look at these nodes, which include the products. Raises `Unroutable`."""
        builder = self._builder
        for call in (node for node in nodes if node.target is not operator.getitem and not is_number(node)):
            if call in self._products or any(source in self._local for source in call.all_input_nodes):
                builder.origin = replace(origin_of(call), completes=None, routed=True)
                with builder.at(call):
                    self._move(call)
        for tensor in [tensor for tensor in self._local if maker_of(tensor)[0] in self.settled]:
            if any(
                user not in self.settled and (tensor in reads_values(user) or has_effect(user)) for user in tensor.users
            ):
                builder.origin = replace(origin_of(tensor), completes=None, routed=True)
                with builder.at(tensor):
                    self._leave(tensor)
        if len(self._sorts) > 1:
            raise Unroutable("the picks are sorted twice")

    # Calls

    def _move(self, call: fx.Node) -> None:
        if call in self._products:
            self._product(call)
            return
        is_blank = reads_only_type(call.target) and not has_effect(call)
        if is_blank or completed_output(call) is not None or not hasattr(call.target, "overloadpacket"):
            return
        operands = Signature(call).operands
        key, operand = next((key, each) for key, each in operands.items() if each in self._local)
        (pairs, rows), access = self._local[operand], access_of(call)
        if access and (meaning := self._meaning(access)):
            self._access(call, access, meaning)
        elif sums_picks(call, pairs):
            self.replacements[call] = self._ways.back(rows, shape_of(call), by_pair=False)
        elif self._must_move(operand, pairs) or (call in self._between and all(map(self._is_there, operands.values()))):
            self._row_by_row(call, key, pairs)
        else:
            return
        self.settled.add(call)

    def _is_there(self, tensor: fx.Node) -> bool:
        return tensor in self._local or is_constant(tensor)

    def _must_move(self, tensor: fx.Node, pairs: Pairs) -> bool:
        """Whether a tensor by pair must not travel: its order is no token's, or it is more than a number for each."""
        width = math.prod(size for dim, size in enumerate(shape_of(tensor)) if dim not in pairs.dims)
        return self.sorting is not None and (pairs.is_sorted or (self._ways.picks > 1 and width != 1))

    def _product(self, call: fx.Node) -> None:
        """One that makes the gradients of both operands becomes two, so that the weight's can wait."""
        builder, slots, arrivals = self._builder, product_slots(call), self._ways.arrivals
        operands = []
        for key, operand in Signature(call).operands.items():
            if key in slots and (pairs := slots[key]):
                operands.append(self._get(operand, pairs))
            elif key in slots:
                operands.append(operand)
                self.by_expert[operand] = Split(0, self._ways.cut)
        factors, ends = [operands], arrivals.ends if suits_kernel(call) else arrivals.ends_on_host
        if len(operands) == 3:
            rows, matrices, gradient = operands
            turned = builder.transposed(matrices)
            turned.meta["val"] = builder.fake(turned.meta["val"], self._shape(shape_of(turned), None), (0, 2, 1))
            factors = [[gradient, turned], [builder.transposed(rows), gradient]]
        for tensor in tensors_of(call):
            place = maker_of(tensor)[1]
            self._note(tensor, slots[place], self._multiply(tensor, slots[place], ends, *factors[place]))
        self.settled.add(call)

    def _multiply(self, old: fx.Node, pairs: Pairs | None, ends: fx.Node, left: fx.Node, right: fx.Node) -> fx.Node:
        """A weight's gradient that is transposed next is made the other way round, and so needs no copy."""
        builder, shape = self._builder, self._shape(shape_of(old), pairs)
        if pairs or [user.target for user in old.users] != [aten.transpose.int]:
            return builder.add(GROUPED_MM, (left, right, ends), builder.fake(old.meta["val"], shape), WHOLE)
        operands = builder.transposed(right), builder.transposed(left), ends
        fake = builder.fake(old.meta["val"], (shape[0], shape[2], shape[1]))
        return builder.transposed(builder.add(GROUPED_MM, operands, fake, WHOLE))

    def _row_by_row(self, call: fx.Node, slot: Slot, pairs: Pairs) -> None:
        slots = follow_pairs(call, slot, pairs, self._ways.tokens, self._ways.picks)
        target, given = call.target, passed_arguments(call)
        if is_reshape(call) and target is not aten.clone.default:
            target, given = aten.view.default, {"self": call.all_input_nodes[0], "size": None}
        given |= dict.fromkeys(given.keys() & SHAPES)
        fx.map_arg(given, _refuse_number)
        for key, operand in Signature(call).operands.items():
            new = self._get(operand, slots[key]) if key in slots else self._for_all_picks(operand, call, slots[0])
            name = "self" if target is aten.view.default else key.argument
            old = given[name]
            given[name] = [*old[: key.item], new, *old[key.item + 1 :]] if isinstance(old, list | tuple) else new
        for name in given.keys() & SHAPES:
            given[name] = list(map(self._builder.size, self._shape(shape_of(call), slots[0])))
        self._add(call, target, given, slots)

    def _add(self, call: fx.Node, target: Any, given: dict[str, Any], slots: Mapping[Any, Pairs | None]) -> None:
        """Add the call that stands for an old one. `slots` say where its results have their pairs."""
        builder, old = self._builder, call.meta["val"]
        if isinstance(old, Tensor):
            self._note(call, slots[0], builder.call(target, given, self._fake(old, slots[0]), WHOLE))
            return
        fakes = [self._fake(fake, slots[place]) for place, fake in enumerate(old)]
        results = builder.results_of(builder.call(target, given, fakes, WHOLE))
        for tensor in tensors_of(call):
            self._note(tensor, slots[place := maker_of(tensor)[1]], results[place])

    def _note(self, old: fx.Node, pairs: Pairs | None, new: fx.Node) -> None:
        if pairs:
            self._local[old] = pairs, new
        else:
            self.by_expert[old], self.replacements[old] = Split(0, self._ways.cut), new

    def _shape(self, shape: Shape, pairs: Pairs | None) -> Shape:
        if pairs is None:
            return self._ways.cut.local_size(self._builder.member), *shape[1:]
        if not all(isinstance(size, int) for dim, size in enumerate(shape) if dim not in pairs.dims):
            raise Unroutable("the width of the pairs varies")
        sizes: dict[int, Size] = dict.fromkeys(pairs.dims, 1) | {pairs.dims[0]: self._ways.count}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(shape))

    def _fake(self, fake: Tensor, pairs: Pairs | None) -> Tensor:
        shape = self._shape(tuple(map(size_of, fake.shape)), pairs)
        return self._builder.fake(fake, shape, self._builder.order_of(fake))

    # Lookups

    def _meaning(self, access: RowAccess) -> Meaning | None:
        if self.sorting is None or (meaning := self.sorting.meaning(access.indices)) is None:
            return None
        if meaning is not Meaning.EXPERT:
            self._sorts.add(self.sorting.sort_of(access.indices))
        return meaning

    def _access(self, call: fx.Node, access: RowAccess, meaning: Meaning) -> None:
        ways, (table, _, values, adds) = self._ways, access
        wanted = {Meaning.TOKEN: ways.tokens, Meaning.EXPERT: ways.experts}.get(meaning, self._pairs)
        repeats = meaning is Meaning.EXPERT or (meaning is Meaning.TOKEN and ways.picks > 1)
        if plain(shape_of(table)[0]) != wanted or (values and repeats and not adds):
            raise Unroutable(f"{call.target} does not reach each row")
        is_by_token = meaning is Meaning.TOKEN or (meaning is Meaning.ORDER and ways.picks == 1 and adds)
        at_index, of_table = (UNSORTED, SORTED) if meaning is Meaning.INVERSE else (SORTED, UNSORTED)
        if values and is_by_token:
            self._sum_by_token(call, self._get(values, SORTED), table if adds and not is_zero(table) else None)
        elif values and adds and not is_zero(table):
            raise Unroutable(f"{call.target} adds to other values")
        elif meaning is Meaning.EXPERT:
            self._access_by_expert(call, table, values)
        elif is_by_token:
            self._local[call] = SORTED, self._by_token(table)
        elif values:
            self._local[call] = of_table, self._get(values, at_index)
        else:
            self._local[call] = at_index, self._get(table, of_table)

    def _access_by_expert(self, call: fx.Node, table: fx.Node, values: fx.Node | None) -> None:
        """Look up a bias, say, or add up its gradient."""
        experts = self._ways.arrivals.experts
        if values is None:
            self.by_expert[table] = Split(0, self._ways.cut)
            self._add(call, aten.index_select.default, {"self": table, "dim": 0, "index": experts}, {0: SORTED})
        else:
            fake = self._fake(call.meta["val"], None)
            options = {"dtype": fake.dtype, "device": fake.device}
            zeros = self._builder.add(aten.zeros.default, (list(fake.shape),), fake, WHOLE, options)
            given = {"self": zeros, "indices": [experts], "values": self._get(values, SORTED), "accumulate": True}
            self._add(call, aten.index_put.default, given, {0: None})
        self.settled.add(call)

    # The ways there

    def _by_token(self, tensor: fx.Node) -> fx.Node:
        if tensor not in self._arrived:
            self._arrived[tensor] = self._ways.there(tensor, self._shape(shape_of(tensor), SORTED)[1:], by_pair=False)
        return self._arrived[tensor]

    def _for_all_picks(self, tensor: fx.Node, call: fx.Node, pairs: Pairs) -> fx.Node:
        """A call's operand that is the same for all pairs, or for each token's."""
        shape, result = shape_of(tensor), Signature(call).result
        has_tokens = (
            pairs.dims == (0, 1) and len(shape) == len(result) and shape[:2] == (result[0], 1) and shape[0] != 1
        )
        return self._builder.repeated(tensor) if is_constant(tensor) and not has_tokens else self._by_token(tensor)

    def _get(self, tensor: fx.Node, pairs: Pairs) -> fx.Node:
        """A tensor's rows at the experts. What makes it is run there too, if that sends less."""
        if tensor not in self._local:
            self._fetch(tensor, pairs)
        if self._local[tensor][0] != pairs:
            raise Unroutable(f"{tensor} is read as sorted and as unsorted")
        return self._local[tensor][1]

    def _fetch(self, tensor: fx.Node, pairs: Pairs) -> None:
        builder, ways, (call, position) = self._builder, self._ways, maker_of(tensor)
        shape = self._shape(shape_of(tensor), pairs)
        value = arguments(call).get("fill_value", FILLS[call.target]) if call.target in FILLS else call
        if not isinstance(value, fx.Node):
            assert ways.arrivals  # which know the number of rows
            given = {"size": list(map(builder.size, shape)), "fill_value": value}
            fake = call.meta["val"]
            self._add(call, aten.full.default, given | {"dtype": fake.dtype, "device": fake.device}, {0: pairs})
        elif not self._must_move(tensor, pairs) and pairs.dims == (1,):
            with ways.at_the_tokens():
                rows = builder.transposed(tensor)
            self._local[tensor] = pairs, builder.transposed(ways.there(rows, shape[:1], by_pair=True))
        elif not self._must_move(tensor, pairs):
            self._local[tensor] = pairs, builder.like(ways.there(tensor, shape[len(pairs.dims) :], by_pair=True), shape)
        elif call.op != "call_function" or has_effect(call) or completed_output(call) is not None:
            raise Unroutable(f"{call} cannot run at the experts")
        elif (access := access_of(call)) and (meaning := self._meaning(access)):
            self._access(call, access, meaning)
        else:
            self._row_by_row(call, position, pairs)
        if tensor not in self._local:
            raise Unroutable(f"{tensor} has no row for each pair")

    # The ways back

    def _sum_by_token(self, call: fx.Node, rows: fx.Node, added_to: fx.Node | None) -> None:
        total = self._ways.back(rows, shape_of(call), by_pair=False)
        with self._ways.at_the_tokens():
            if added_to:
                total = self._builder.add(aten.add.Tensor, (added_to, total), call.meta["val"], WHOLE)
        self.replacements[call] = total

    def _leave(self, tensor: fx.Node) -> None:
        """Bring back a tensor by pair, for the readers that stay with the tokens."""
        builder, (pairs, rows), shape = self._builder, self._local[tensor], shape_of(tensor)
        if self._must_move(tensor, pairs):
            raise Unroutable(f"{tensor} is read where the tokens are")
        if pairs.dims != (1,):
            self.replacements[tensor] = self._ways.back(rows, shape, by_pair=True)
            return
        back = self._ways.back(builder.transposed(rows), shape[::-1], by_pair=True)
        with self._ways.at_the_tokens():
            self.replacements[tensor] = builder.transposed(back)


def _refuse_number(operand: fx.Node) -> None:
    if is_number(operand):
        raise Unroutable("an op takes a number that differs between ranks")
