"""Replaces torch's fused attention by operators that can run on any of the queries and keys."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ...analysis.rows import from_inputs_alone
from ...analysis.tokens import maker_of, shape_of
from ...ir import Plan
from ...ir.aten import add_node, arguments, aten, origin_of, owner, remove_dead
from ...ir.plan import copy_graph
from ...ir.region import size_node
from ...kernels.attention import ATTENTION, ATTENTION_BACKWARD, Keys
from ...kernels.recipes import recipe_text
from ...torch_compat.graphs import call_node
from ...torch_compat.tracing import faking, mode_of
from ..registry import register_pass
from .masks import RecipeWriter
from .patterns import open_patterns

_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_FORWARDS = {"autopar::block_attention", *(f"aten::_scaled_dot_product_{kernel}" for kernel in _KERNELS)}


@register_pass("tile_attention")
def tile_attention(plan: Plan) -> None:
    """Under `context`, run attention tile by tile, and compute of its mask only the tile at hand.

    Needs: the trace.
    Leaves: `autopar::attention` and its backward in place of each fused kernel, unless its bias needs a gradient.
    Results differ by rounding alone.
    """
    if plan.strategy.context == 1 or plan.trace is None:
        return
    graph = copy_graph(plan.trace.graph)
    open_patterns(graph, from_inputs_alone(graph))
    recipes, backwards = RecipeWriter(graph), dict[fx.Node, list[fx.Node]]()
    for node in graph.nodes:
        if _name_of(node) in _FORWARDS:
            backwards[node] = []
        elif _name_of(node).removesuffix("_backward") in _FORWARDS:
            given = arguments(node)
            backwards.get(maker_of(owner(given.get("out") or given["result"]))[0], []).append(node)
    for forward, others in backwards.items():
        # A plan for one rank is there to be held against eager code, and so must draw as that does.
        if _suits_tiles(forward, others) and (plan.mesh.context > 1 or not arguments(forward).get("dropout_p")):
            _replace(forward, others, recipes)
    remove_dead(graph)
    plan.trace = replace(plan.trace, graph=graph)


def _name_of(node: fx.Node) -> str:
    return node.target.name() if hasattr(node.target, "overloadpacket") else ""  # type: ignore[union-attr]


def _results(call: fx.Node) -> dict[int, fx.Node]:
    return {maker_of(user)[1]: user for user in call.users}


def _suits_tiles(forward: fx.Node, backwards: list[fx.Node]) -> bool:
    given = arguments(forward)
    query, key, value = (shape_of(given[name]) for name in ("query", "key", "value"))
    fake = given["query"].meta["val"]
    if len(query) != 4 or not (fake.is_cpu or (fake.is_cuda and fake.dtype is not torch.float64)):
        return False
    if not all(isinstance(size, int) for size in (query[1], query[3], key[1], value[3])) or 0 in (*query, *key):
        return False
    books = [reader for position, result in _results(forward).items() if position for reader in result.users]
    is_usual = query[2] != 1 and query[0] == key[0] and key[:3] == value[:3] and query[1] % key[1] == 0
    return is_usual and set(books) <= set(backwards) and all(max(_results(each)) < 3 for each in backwards)


def _mask_of(given: dict[str, Any]) -> fx.Node | None:
    if "table" in given:  # of `mask_blocks`
        return maker_of(given["table"])[0].all_input_nodes[0]
    mask: fx.Node | None = given.get("attn_mask") or given.get("attn_bias")
    return mask


def _replace(forward: fx.Node, backwards: list[fx.Node], recipes: RecipeWriter) -> None:
    graph, given = forward.graph, arguments(forward)
    operands, dropout = [given[name] for name in ("query", "key", "value")], given.get("dropout_p", 0.0)
    tensors, recipe = recipes.write(mask, forward) if (mask := _mask_of(given)) else ([], recipe_text([]))
    query, seed = operands[0].meta["val"], None
    with graph.inserting_before(forward), faking(mode_of(query)):
        lengths = [size_node(graph, each.meta["val"].shape[2], forward) for each in operands[:2]]
        if dropout:
            seed = add_node(graph, aten.randint.default, 2**62, [], device=torch.device("cpu"), like=forward)
        options = recipe, bool(given.get("is_causal")), dropout, given["scale"]
        shared = tensors, None, seed, *lengths, 1, 0, Keys.ALL.value, *options
        logsumexp = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
        made = _in_place_of(
            forward, ATTENTION, (*operands, None, None, *shared), [forward.meta["val"][0], logsumexp], 1
        )
    for backward in backwards:
        with graph.inserting_before(backward):
            fakes = [fake if new is None else new for new, fake in zip(backward.meta["val"], _fakes_of(operands))]
            _in_place_of(backward, ATTENTION_BACKWARD, (backward.args[0], *operands, *made, *shared), fakes, 3)
    for old in (*backwards, forward):  # one that draws would not count as dead
        for node in (*old.users, old):
            graph.erase_node(node)


def _fakes_of(nodes: list[fx.Node]) -> list[Any]:
    return [node.meta["val"] for node in nodes]


def _in_place_of(old: fx.Node, op: Any, args: tuple[Any, ...], fakes: list[Any], count: int) -> list[fx.Node]:
    """Add a call, whose first `count` results replace those of another."""
    call = call_node(old.graph, op, args)
    results = [call_node(old.graph, operator.getitem, (call, position)) for position in range(len(fakes))]
    for node, fake in zip((call, *results), (fakes, *fakes)):
        node.meta.update(val=fake, origin=origin_of(old))
    for result in old.users:
        if (position := maker_of(result)[1]) < count:
            result.replace_all_uses_with(results[position])
    return results
