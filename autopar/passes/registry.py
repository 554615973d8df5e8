"""The passes by name, and the order in which a strategy's passes run."""

from __future__ import annotations

import graphlib
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points

from ..errors import PassError
from ..ir import Plan
from ..strategy.options import suggest

ENTRY_POINTS = "autopar.passes"

#: These run last, on each variant of a region as the runtime first needs it. So no plugin can come among them.
LOWERING = ("specialize_regions", "fuse_kernels", "accumulate_in_place", "reuse_memory")
BUILT_IN = (
    "cast",
    "prune_outputs",
    "find_experts",
    "split_batches",
    "tile_attention",
    "split_sequence",
    "split_layers",
    "exchange_attention",
    "exchange_tokens",
    "chunk_products",
    "cut_products",
    "recompute",
    "hide_deliveries",
    "defer_weight_gradients",
    "cut_stages",
    "form_regions",
    "order_schedule",
    "interleave_batches",
    "shard_optimizer_states",
    "shard_gradients",
    "shard_parameters",
    "offload_optimizer_states",
    "offload_parameters",
    "reshard_weights",
    "insert_collectives",
    "bucket_gradients",
    "bucket_parameters",
    "split_hierarchical",
    "overlap",
    "offload_activations",
    "plan_memory",
    *LOWERING,
)

Rewrite = Callable[[Plan], None]
Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Pass:
    """A registered pass: its function, and the passes that it must run after and before."""

    name: str
    rewrite: Rewrite
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()


_registry: dict[str, Pass] = {}


def register_pass(name: str, *, after: Names = None, before: Names = None) -> Callable[[Rewrite], Rewrite]:
    """Register `def my_pass(plan: ir.Plan) -> None`. It runs only for a strategy that names it in `passes`.

    It runs right after the last pass in `after`; failing that, right before the first in `before`; failing both,
    right before `plan_memory`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise PassError(
            f"A pass's name is up to 100 letters, digits, dots, dashes and underscores, not {name!r}. "
            f'Write @autopar.register_pass("my_pass").'
        )

    def register(rewrite: Rewrite) -> Rewrite:
        if not callable(rewrite):
            raise PassError(f"register_pass({name!r}) decorates a function of the plan, not {rewrite!r}.")
        if name in _registry:
            first = _module_of(_registry[name].rewrite)
            # At a prompt or in a notebook, running a definition again is how one edits it.
            if not (hasattr(sys, "ps1") and first == _module_of(rewrite) == "__main__"):
                raise PassError(f"A pass named {name!r} is already registered, by {first}. Choose another name.")
        _registry[name] = Pass(name, rewrite, _names(after), _names(before))
        return rewrite

    return register


def _names(names: Names) -> tuple[str, ...]:
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if names is not None and not all(isinstance(name, str) for name in found):
        raise PassError(f"after= and before= take the name of a pass, or a list of names, not {names!r}.")
    return tuple(name for name in found if name is not None)


def _module_of(rewrite: Rewrite) -> str:
    return getattr(rewrite, "__module__", "an unknown module")


def plugin_names() -> list[str]:
    """The passes that a strategy may name, registered or installed. Imports none of them."""
    return sorted({*_registry, *entry_points(group=ENTRY_POINTS).names} - set(BUILT_IN))


def find(name: str) -> Pass:
    """The pass of this name, imported from the package that offers it if need be."""
    if name in BUILT_IN:
        return _registry[name]
    installed = {offer.value: offer for offer in entry_points(group=ENTRY_POINTS, name=name)}
    if len(installed) > 1:
        raise PassError(f"Both {' and '.join(sorted(installed))} offer a pass named {name!r}. Uninstall one of them.")
    # Imported even if the name is taken, so that a script's pass never shadows an installed one in silence.
    for source, offer in installed.items():
        before = dict(_registry)
        try:
            offer.load()
        except Exception as error:
            for half_made in _registry.keys() - before.keys():
                del _registry[half_made]
            raise PassError(
                f"The plugin {name!r} failed to import from {source}: {type(error).__name__}: {error}"
            ) from error
        if name not in _registry:
            raise PassError(
                f"{source} is installed as the pass {name!r}, but does not register it. "
                f"Decorate the function with @autopar.register_pass({name!r})."
            )
    if name not in _registry:
        known = plugin_names()
        listed = f" Those known are {', '.join(known)}." if known else " No plugin is registered or installed."
        raise PassError(f"There is no pass named {name!r}.{suggest(name, known) or listed}")
    return _registry[name]


def adopt(plugins: Sequence[Pass]) -> None:
    """Register those of another process's plugins that this one has no way to import."""
    running = {*BUILT_IN, *(plugin.name for plugin in plugins)}
    for plugin in plugins:
        if plugin.name not in plugin_names():
            after, before = (running.intersection(names) for names in (plugin.after, plugin.before))
            register_pass(plugin.name, after=after, before=before)(plugin.rewrite)


def pass_order(extra: Sequence[str]) -> list[Pass]:
    """The built-in passes and these, in the order in which they run."""
    for name in extra:
        if name in BUILT_IN:
            raise PassError(f"{name!r} is built in and always runs. Leave it out of passes.")
    plugins = [find(name) for name in extra]
    built_in = [name for name in BUILT_IN if name not in LOWERING]
    running = [*built_in, *extra]
    predecessors: dict[str, set[str]] = {name: set() for name in running}
    for first, second in itertools.pairwise(built_in):
        predecessors[second].add(first)
    for plugin in plugins:
        for other in (*plugin.after, *plugin.before):
            if other in LOWERING:
                raise PassError(
                    f"The pass {plugin.name!r} is ordered against {other!r}, which runs on each region after all "
                    f"plugins. To run last, use after='plan_memory'."
                )
            # A constraint on a plugin that exists but is not in use has nothing to hold.
            if other not in running and other not in plugin_names():
                raise PassError(
                    f"The pass {plugin.name!r} is ordered against {other!r}, and there is no such pass."
                    f"{suggest(other, running)}"
                )
        predecessors[plugin.name].update(name for name in plugin.after if name in running)
        for name in set(plugin.before) & set(running):
            predecessors[name].add(plugin.name)
    try:
        graphlib.TopologicalSorter(predecessors).prepare()
    except graphlib.CycleError as error:
        cycle = " before ".join(error.args[1])
        raise PassError(
            f"The passes cannot be ordered, as they form a cycle: {cycle}. Change an after= or before= among them."
        ) from None

    order: list[str] = []

    def place(name: str) -> None:
        for earlier in running:
            if earlier in predecessors[name] and earlier not in order:
                place(earlier)
        if name not in order:
            order.append(name)
            for plugin in plugins:
                anchors = set(plugin.after) & set(running)
                if name in anchors and anchors <= set(order):
                    place(plugin.name)

    for name in built_in[:-1]:
        place(name)
    loose = [plugin.name for plugin in plugins if not set(plugin.after) & set(running)]
    for name in (*loose, built_in[-1], *extra):
        place(name)
    return [_registry[name] for name in (*order, *LOWERING)]
