"""Labels each traced node with the module, layer and checkpoint that caused it, in forward and in backward."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor, fx, nn

from ...ir.aten import Origin, aten
from ...torch_compat.autograd import hooks_so_far, is_custom, next_sequence_number, nodes_behind, sequence_number


def find_layers(modules: Mapping[str, nn.Module]) -> set[str]:
    """The largest modules that have weights and hold no list of modules: a decoder layer, an embedding, a head."""
    lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)]
    lists = [path for path in lists if not isinstance(modules[path], nn.utils.parametrize.ParametrizationList)]
    above = {""} | {path[:end] for path in lists for end in range(len(path) + 1) if path[end : end + 1] in (".", "")}
    return {
        path
        for path, module in modules.items()
        if path not in above and path.rpartition(".")[0] in above and next(module.parameters(), None) is not None
    }


class Origins:
    """Keeps the current `Origin` during a trace, and labels new nodes with it.

    Code between layers belongs to the block before it, so a block starts only where a layer does.
    """

    def __init__(self, graph: fx.Graph, layers: Collection[str], fused: Collection[str] = ()) -> None:
        self._graph, self._layers, self._fused = graph, layers, fused
        self.current = Origin("", 0, "inputs", fused="" in fused)
        #: Whether backward runs a custom function or a hook that forward registered.
        self.custom_blocks: set[int] = set()
        self._checkpoints, self._hooks = 0, hooks_so_far()
        self._parts: set[str] = set()
        self._sequence_numbers, self._history = [0], [self.current]

    def switch(self, origin: Origin) -> None:
        """Give the unlabelled tail of the graph to the current origin, then move on."""
        for node in reversed(self._graph.nodes):
            if "origin" in node.meta:
                break
            node.meta["origin"] = self.current
        self.current = origin
        if not origin.backward:
            self._sequence_numbers.append(next_sequence_number())
            self._history.append(origin)

    def new_block(self, label: str) -> None:
        self.switch(replace(self.current, block=self.current.block + 1, label=label, part=(0, "")))

    @contextlib.contextmanager
    def module(self, path: str) -> Iterator[None]:
        """A block in which new nodes belong to the module at `path`.

        An exception leaves the origin as it is, to show where it came from.
        """
        outer = self.current.path
        if path in self._layers:
            self.new_block(path)
        elif path.rpartition(".")[0] == self.current.label and path not in self._parts:
            self._parts.add(path)
            self.switch(replace(self.current, part=(len(self._parts), path)))
        self.switch(replace(self.current, path=path, fused=path in self._fused))
        yield
        self.switch(replace(self.current, path=outer, fused=outer in self._fused))

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[None]:
        outer = self.current.checkpoint
        self._checkpoints += 1
        self.switch(replace(self.current, checkpoint=outer or self._checkpoints))
        yield
        self.switch(replace(self.current, checkpoint=outer))

    def start_backward(self, roots: Iterable[Tensor]) -> None:
        """Switch to backward, and make each autograd node behind `roots` switch to its own origin when it runs.

        An autograd node belongs to the origin that was current when it got its sequence number. The custom functions
        that tracing itself applies have the attribute `is_autopars`.
        """
        self.switch(replace(self.current, backward=True))
        if hooks_so_far() != self._hooks:  # a hook may be anywhere
            self.custom_blocks.update(origin.block for origin in self._history)
        for function in nodes_behind(roots):
            origin = self._history[bisect.bisect_right(self._sequence_numbers, sequence_number(function)) - 1]
            if is_custom(function) and not hasattr(function, "is_autopars"):
                self.custom_blocks.add(origin.block)
            function.register_prehook(lambda _, origin=origin: self.switch(replace(origin, backward=True)))

    def mark_complete(self, output: int, gradient: Tensor | None) -> Tensor | None:
        """Pass an output's complete gradient through an `alias` whose origin names that output."""
        if gradient is None:
            return None
        before = self.current
        self.switch(replace(before, completes=output))
        marked: Tensor = aten.alias.default(gradient)
        self.switch(before)
        return marked
