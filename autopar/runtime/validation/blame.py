"""Finds the modules whose traced code differs from their eager code, by running some of them eagerly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from torch import nn

from ...ir.aten import Trace, origin_of

#: Each trial traces the model and compares it again. After this many, the best answer so far stands.
MAX_TRIALS = 24


def culprits(
    trace: Trace, modules: Mapping[str, nn.Module], agrees_without: Callable[[Sequence[str]], bool]
) -> list[str]:
    """Return a few small modules without which the graph agrees with eager code. The last resort is the root."""
    for trials, paths in enumerate(_classes(trace, modules)[:MAX_TRIALS], 1):
        if agrees_without(paths):
            while len(paths) > 1 and trials < MAX_TRIALS:
                halves, trials = (paths[: len(paths) // 2], paths[len(paths) // 2 :]), trials + 2
                if (half := next(filter(agrees_without, halves), None)) is None:
                    break
                paths = half
            return paths
    return [""]


def _classes(trace: Trace, modules: Mapping[str, nn.Module]) -> list[list[str]]:
    """The paths of the traced modules of each class. A class whose modules have few ops comes first."""
    ops: Counter[str] = Counter()
    for node in trace.graph.nodes:
        path = origin_of(node).path if node.op == "call_function" else ""
        while path:
            ops[path] += 1
            path = path.rpartition(".")[0]
    classes: dict[type, list[str]] = {}
    for path, module in modules.items():
        if ops[path] and type(module).forward is not nn.Module.forward:  # a list is never called
            classes.setdefault(type(module), []).append(path)
    return sorted(classes.values(), key=lambda paths: (max(map(ops.__getitem__, paths)), -paths[0].count(".")))
