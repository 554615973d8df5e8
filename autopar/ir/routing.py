"""Routing: the placements and the ops with which a trace takes tokens to their experts, and back.

A *pair* is a token and one of the experts that it has picked. The ops here never run: a pass replaces them. Their
`picked` is `[tokens, picks]`, and has each token's experts.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Routed:
    """The placement of one chunk's rows: where their tokens are, or at their experts. With no chunk, of the counts."""

    at_experts: bool
    chunk: int | None = None


_LIBRARY = torch.library.Library("autopar", "FRAGMENT")
_LIBRARY.define("expert_rows(Tensor picked, int experts, bool is_sorted) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define("to_experts(Tensor picked, Tensor tensor, bool by_pair) -> Tensor")
_LIBRARY.define("from_experts(Tensor picked, Tensor rows, bool by_pair) -> Tensor")
#: For the pairs at a rank, sorted by expert: each one's expert among the rank's own, and where each expert's pairs end,
#: on the device and for the host to read.
EXPERT_ROWS = torch.ops.autopar.expert_rows.default
#: A row for each of those pairs, from a tensor of `[tokens, ...]`, or if `by_pair` of `[tokens, picks, ...]`.
TO_EXPERTS = torch.ops.autopar.to_experts.default
#: The way back. Unless it goes `by_pair`, it sums each token's rows.
FROM_EXPERTS = torch.ops.autopar.from_experts.default
ROUTING = (EXPERT_ROWS, TO_EXPERTS, FROM_EXPERTS)
