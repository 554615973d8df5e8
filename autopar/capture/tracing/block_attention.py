"""Attention under a mask that depends on the batch, as operators that look at the mask when they run.

Flash attention takes no mask. So `mask_blocks` cuts a padded or packed mask into blocks, once for all layers, and
`block_attention` gives each block to torch's fastest kernel. Any other mask is applied as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...torch_compat.autograd import recording_inside_an_operator
from .blocks import MaskBlock, find_blocks

#: Shorter sequences keep their mask. Looking at it makes the host wait for the device, which only long ones repay.
MIN_LENGTH = 512
#: Each block costs a kernel's call. A mask stays unless it has this many scores for each block beyond the first.
SCORES_FOR_A_BLOCK = {"cpu": 2**13, "cuda": 2**20}
MAX_BLOCKS = 1024

_DENSE = -1  # in place of the number of blocks
_GRAPHS = "_autopar_graphs"


@torch.library.custom_op("autopar::mask_blocks", mutates_args=())
def mask_blocks(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return a table of a mask's blocks, on the host, and what is left of the mask: no memory, if it has blocks."""
    most = min(MAX_BLOCKS, 1 + mask.numel() // SCORES_FOR_A_BLOCK.get(mask.device.type, SCORES_FOR_A_BLOCK["cuda"]))
    blocks, table = find_blocks(mask[:, 0], most), _blank_table()
    table[0] = _DENSE if blocks is None else len(blocks)
    if blocks is None:
        return table, mask.clone(memory_format=torch.contiguous_format)
    if blocks:
        table[1 : len(blocks) + 1] = torch.tensor(blocks, dtype=table.dtype, device="cpu")
    return table, mask.new_zeros(()).expand(mask.shape)


def _blank_table() -> Tensor:
    return torch.zeros(1 + MAX_BLOCKS, len(MaskBlock._fields), dtype=torch.int64, device="cpu")


@mask_blocks.register_fake
def _(mask: Tensor) -> tuple[Tensor, Tensor]:
    return _blank_table(), mask.new_empty(mask.shape)


class _Call(NamedTuple):
    """One call of torch's attention: where its operands lie in the whole ones, and its result."""

    block: MaskBlock
    operands: list[Tensor]
    result: Tensor


def _attend(operands: Sequence[Tensor], table: Tensor, mask: Tensor, scale: float | None, trains: bool) -> list[_Call]:
    """Run attention on each block. If it `trains`, each result has an autograd graph of its own."""
    query, key, _ = operands
    (count,), grouped = table[0, :1].tolist(), query.shape[1] != key.shape[1]
    whole = MaskBlock(0, len(query), 0, query.shape[2], 0, key.shape[2], False)
    blocks = [whole] if count == _DENSE else [MaskBlock(*row) for row in table[1 : count + 1].tolist()]
    calls = []
    with recording_inside_an_operator(), torch.set_grad_enabled(trains):
        for block in blocks:
            block = block._replace(end_row=len(query)) if len(mask) == 1 else block
            spans = zip(operands, (block.queries, block.keys, block.keys))
            parts = [tensor.detach()[block.rows, :, span].requires_grad_(trains) for tensor, span in spans]
            options: dict[str, Any] = {"attn_mask": mask} if count == _DENSE else {"is_causal": bool(block.is_causal)}
            result = scaled_dot_product_attention(
                parts[0], parts[1], parts[2], scale=scale, enable_gqa=grouped, **options
            )
            calls.append(_Call(block, parts, result))
    return calls


def _like_result(query: Tensor, value: Tensor) -> Tensor:
    """Its heads lie next to each other, as in the kernels' own results."""
    rows, heads, length, _ = query.shape
    return query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)


def _joined(like: Tensor, pieces: list[tuple[slice, slice, Tensor]]) -> Tensor:
    """Add pieces up in `like`. One that covers it, and is laid out alike, is the result itself."""
    if len(pieces) == 1 and ((only := pieces[0][2]).shape, only.stride()) == (like.shape, like.stride()):
        return only
    like.zero_()
    for rows, positions, piece in pieces:
        like[rows, :, positions] += piece
    return like


@torch.library.custom_op("autopar::block_attention", mutates_args=())
def block_attention(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, mask: Tensor, scale: float | None, trains: bool
) -> tuple[Tensor, Tensor]:
    """Return attention's result, and an empty tensor that carries the blocks' autograd graphs to backward."""
    calls = _attend((query, key, value), table, mask, scale, trains)
    carrier = torch.empty(0, device="cpu")
    if trains:
        vars(carrier)[_GRAPHS] = calls
    pieces = [(call.block.rows, call.block.queries, call.result.data) for call in calls]
    return _joined(_like_result(query, value), pieces), carrier


@block_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like_result(query, value), torch.empty(0, device="cpu")


@torch.library.custom_op("autopar::block_attention_backward", mutates_args=())
def block_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    carrier: Tensor,
    table: Tensor,
    mask: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three gradients. `result` is an operand so that nothing writes over it, as the graphs may hold it."""
    operands = (query, key, value)
    calls: list[_Call] = vars(carrier).pop(_GRAPHS, None) or _attend(operands, table, mask, scale, True)
    pieces: list[list[tuple[slice, slice, Tensor]]] = [[], [], []]
    while calls:
        block, parts, attended = calls.pop()
        with recording_inside_an_operator():
            found = torch.autograd.grad(attended, parts, gradient[block.rows, :, block.queries])
        for own, span, piece in zip(pieces, (block.queries, block.keys, block.keys), found):
            own.append((block.rows, span, piece))
    for_query, for_key, for_value = (_joined(_like_result(t, t), own) for t, own in zip(operands, pieces))
    return for_query, for_key, for_value


@block_attention_backward.register_fake
def _(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _like_result(query, query), _like_result(key, key), _like_result(value, value)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.scale = inputs[5]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *block_attention_backward(gradient, *ctx.saved_tensors, ctx.scale), None, None, None, None


block_attention.register_autograd(_backward, setup_context=_save)
