"""Counts the floating-point operations of the products that torch's flop counter has no formula for.

A formula takes the shapes of an op's tensors, in the order of its arguments.
"""

from __future__ import annotations

import math

from ..ir.values import Size

Shape = tuple[Size, ...]


def attention(query: Shape, key: Shape, value: Shape, *others: Shape) -> Size:
    """Two products: the queries with the keys, and the scores with the values."""
    return 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])


def attention_backward(gradient: Shape, *operands: Shape) -> Size:
    """Five products, since the scores are computed again."""
    return 5 * attention(*operands) // 2


def added_product(total: Shape, left: Shape, right: Shape) -> Size:
    return 2 * math.prod(total) * left[-1]


def grouped_product(left: Shape, right: Shape, *others: Shape) -> Size:
    """Each group has a matrix of its own in an operand of three dimensions, and a slice of one of two."""
    groups = left[0] if len(left) == len(right) == 3 else 1
    return 2 * groups * left[-2] * left[-1] * right[-1]


def grouped_product_backward(*operands: Shape) -> Size:
    """The gradients of both operands."""
    return 2 * grouped_product(*operands)
