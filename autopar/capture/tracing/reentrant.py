"""Stops the gradient of a tensor that leaves a reentrant checkpoint other than as its result, as through a hook.

Torch runs such a checkpoint's forward without gradients, and connects only what it returns. A trace runs it with them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_compat.autograd import next_sequence_number, nodes_behind, sequence_number
from ...torch_compat.tensors import base_of, version_of

Edge = tuple[Any, int]


class _Run(NamedTuple):
    """One run of a checkpoint: the sequence numbers of its autograd nodes, and the edges of its results."""

    numbers: range
    results: set[Edge]


class ReentrantCheckpoints:
    """The reentrant checkpoints of one trace."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._views: list[tuple[Tensor, int]] = []

    def run(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run what a checkpoint is given."""
        _edges(args)  # a view gets its node when it is asked for it, which must be before the checkpoint's first
        first = next_sequence_number()
        output = function(*args)
        results = [item for item in (output if isinstance(output, tuple) else [output]) if isinstance(item, Tensor)]
        edges = _edges(results)
        self._runs.append(_Run(range(first, next_sequence_number()), edges))
        self._views += [(tensor, version_of(tensor)) for tensor in results if base_of(tensor) is not tensor]
        torch.clear_autocast_cache()  # or a weight's cast would leave the checkpoint
        return output

    @property
    def wrote_a_view(self) -> bool:
        """Whether a result that is a view has been written since. Its gradient then goes past the result's edge."""
        return any(version_of(view) != version for view, version in self._views)

    def detach_strays(self, outputs: list[Tensor]) -> list[Tensor]:
        """The model's outputs, with no gradient for those that have left a checkpoint in another way."""
        detached = {id(t): t.detach() for t in outputs if self._strays((t.grad_fn, t.output_nr), None)}
        return [detached.get(id(tensor), tensor) for tensor in outputs]

    def stop_strays(self, roots: Iterable[Tensor]) -> None:
        """Make backward drop the gradients that would enter a checkpoint other than through its results."""
        for node in nodes_behind(roots) if self._runs else ():
            if any(strays := [self._strays(edge, node) for edge in node.next_functions]):
                node.register_hook(functools.partial(_without, strays))

    def _strays(self, edge: Edge, reader: Any) -> bool:
        if edge[0] is None:
            return False
        made, read = sequence_number(edge[0]), -1 if reader is None else sequence_number(reader)
        return any(made in run.numbers and read not in run.numbers and edge not in run.results for run in self._runs)


def _edges(values: Iterable[Any]) -> set[Edge]:
    return {(value.grad_fn, value.output_nr) for value in values if isinstance(value, Tensor)}


def _without(strays: list[bool], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if stray else gradient for stray, gradient in zip(strays, gradients))
