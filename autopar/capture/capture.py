"""Traces a call, making modules opaque until the rest of the model traces."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from dataclasses import replace

import torch
from torch.nn.utils.parametrize import is_parametrized

from ..errors import CaptureError
from ..ir.aten import Trace
from ..ir.values import Key, Role
from ..torch_compat.modules import HOOKS, has_global_hooks
from ..torch_compat.releases import warn_if_untested
from .aliases import written_alias
from .call import Call
from .collector import collecting_rarely
from .eager.dry_run import is_foreign
from .eager.opaque import frozen_among
from .guarded import Capture, named_attributes, tensor_operands, type_of
from .guards.equivalence import HookTables, only_requires_grad
from .state import StateSource, substituted
from .structure import Constant, describe_sealed, is_sealed, leaves
from .tracing.fakes import Fakes
from .tracing.normalise import normalise
from .tracing.sizes import symbols_in_shapes
from .tracing.subject import Settings, Subject, is_sparse, within
from .tracing.templates import Candidates, Unequal
from .tracing.tracer import Tracer
from .untraceable import Untraceable, first_line

MISCOMPILED = "gave other results when it was compiled"

log = logging.getLogger("autopar")


def capture(settings: Settings, call: Call, symbolic: bool = False, volatile: Collection[StateSource] = ()) -> Capture:
    """Trace a call. `volatile` is state that the script keeps changing, whose modules therefore run eagerly."""
    warn_if_untested()
    return _capture(settings, call, symbolic, volatile)


def _capture(
    settings: Settings, call: Call, symbolic: bool, volatile: Collection[StateSource], first: Candidates | None = None
) -> Capture:
    """Trace again and again, with more modules opaque each time, until an attempt succeeds.

    With the candidates of a `first` call, that call's changes are in place, and further ones are not tried out.
    """
    subject, compiling = Subject(settings, call), False
    opaque: dict[str, Untraceable] = {}
    changing: set[StateSource] = set()
    # A transcript keeps every tensor alive, and a template's must go when their layer returns.
    layers = subject.layers if settings.lifted is None else ()
    candidates = first or Candidates({path: module for path, module in subject.modules.items() if path in layers})
    for reason in _known_reasons(subject, call, volatile):
        opaque |= dict.fromkeys(reason.paths - opaque.keys(), reason)
        changing |= reason.volatile
    while True:
        if settings.is_layer and opaque:
            opaque = {"": next(iter(opaque.values()))}
        lifted = () if "" in opaque else settings.lifted or ()
        fakes = Fakes(subject, call, symbolic and "" not in opaque, lifted)
        tracer = Tracer(subject, call, fakes, set(opaque), changing, compiling, candidates)
        try:
            # Opaque modules are tried on real tensors, whose garbage is large.
            with contextlib.nullcontext() if opaque else collecting_rarely():
                traced = tracer.trace()
                graph, constants, writers = normalise(traced.module, traced.keys, fakes, subject, opaque)
            used = {node.meta["value"].key for node in graph.find_nodes(op="placeholder")}
            state = {name: slot for name, slot in subject.state.items() if Key(Role.STATE, name) in used}
            if pair := written_alias(tensor_operands(call.tensors, state, constants), writers):
                why = f"writes {pair[0]}, which shares memory with {pair[1]}"
                raise Untraceable([writers[pair[0]]], why, subject.first_line(writers[pair[0]]))
            shapes = fakes.guard()
            if "" not in opaque and (failure := shapes.failure(call.shapes_with(lifted))):
                raise Untraceable([""], f"has sizes that no formula gives ({failure})", subject.first_line(""))
            if traced.initialised and first:
                raise tracer.tracker.blame(traced.initialised)
            if traced.initialised:
                effects = [(c.slot, c.after) for c in traced.initialised if not tracer.tracker.snapshot.stays(c)]
                # If later calls will run this same graph, it is enough to make the first call's changes for it.
                failures = candidates.failures
                with substituted(effects):
                    later = _capture(settings, call, symbolic, volatile, candidates)
                if candidates.failures != failures:  # equal graphs have equal text only if the same layers are copies
                    continue
                if str(later.trace.graph) != str(graph):
                    raise tracer.tracker.blame(traced.initialised)
                return replace(later, effects=effects)
            break
        except Unequal:
            continue
        except Untraceable as reason:
            log.debug("%s cannot be traced: it %s", sorted(reason.paths), reason.why, exc_info=True)
            if "" in opaque:
                raise CaptureError(f"The model {reason.why} ({reason.line}).") from reason
            if not compiling and reason.paths & tracer.tracker.reads.asked_if_compiling:
                compiling = True  # its author may have written another path for compilers
            else:
                _widen(opaque, changing, reason, subject)

    tracer.tracker.reads.extend(subject.snapshot)
    tops = {path: why for path, why in opaque.items() if not any(path != top and within(path, top) for top in opaque)}
    return Capture(
        settings=settings,
        trace=Trace(
            graph,
            fakes.symbols,
            traced.opaque,
            _notes(tops),
            tracer.fields,
            fakes.rows,
            custom_blocks=tracer.custom_blocks,
            wide_tangents=settings.wide_tangents,
            withheld=tracer.withheld,
            rewrites=tracer.rewrites,
            opaque_layers=tracer.marks.layers,
            is_layer=settings.is_layer,
        ),
        output=traced.output,
        differentiable=traced.differentiable,
        withheld_with_gradient=tracer.withheld_with_gradient,
        freezes=frozen_among(fakes.weights, fakes.weights.values(), call.trainable) if call.mode.grad else frozenset(),
        constants=constants,
        state=state,
        opaque=tops,
        symbolic=symbolic,
        lifted=lifted,
        scalars=frozenset(lifted and set(fakes.integer_symbols) - symbols_in_shapes(graph)),
        transcript=tracer.tracker.transcript.entries,
        keywords=list(call.kwargs),
        training=settings.model.training,
        structure=call.structure,
        kinds=call.kinds,
        mode=call.mode,
        trainable=call.trainable,
        shapes=shapes,
        snapshot=subject.snapshot,
        hooks=HookTables(subject.modules),
        read_outside=traced.read_outside,
        state_types={name: type_of(slot.get()) for name, slot in state.items()},
        repeats=tracer.repeats,
        kinship=tracer.kinship,
        tensor_slots={(id(slot.container), slot.key) for slot in subject.state.values()},
        twins=[(slot, subject.state[other]) for name, slot in state.items() for other in subject.names_of(name)[1:]],
        written=frozenset(writers),
        constant_types={name: type_of(tensor) for name, tensor in constants.items()},
        input_attributes=[named_attributes(tensor, subject.snapshot) for tensor in call.tensors],
        names_in_backward=frozenset(tracer.tracker.reads.names_in_backward),
    )


def _widen(opaque: dict[str, Untraceable], changing: set[StateSource], reason: Untraceable, subject: Subject) -> None:
    """Make more of the model opaque. A module that already is so was not the culprit: its parent is tried next."""
    reason.__traceback__ = reason.__cause__ = reason.__context__ = None  # they hold the whole attempt
    shared = {other for source in reason.volatile for other in subject.snapshot.sharing(source)} | reason.volatile
    paths = reason.paths | {source.path for source in shared}
    fresh = {path for path in paths if not any(within(path, top) for top in opaque)}
    if not fresh and shared <= changing:
        fresh = {top.rpartition(".")[0] for top in opaque if any(within(path, top) for path in paths)}
    changing |= shared
    opaque |= dict.fromkeys(fresh, reason)


def _known_reasons(subject: Subject, call: Call, volatile: Collection[StateSource]) -> list[Untraceable]:
    """The reasons for modules to run eagerly that can be found without tracing."""
    snapshot, root = subject.snapshot, subject.first_line("")
    reasons = [
        Untraceable([path], "is named in Strategy(opaque=...)", subject.first_line(path))
        for path in subject.settings.opaque
    ]
    for path in subject.settings.distrusted:
        reasons.append(Untraceable([path], MISCOMPILED, subject.first_line(path)))
    if subject.settings.restless_arguments:
        reasons.append(Untraceable([""], "takes a Python value that keeps changing (pass it as a tensor)", root))
    for path in subject.settings.restless_sizes:
        reasons.append(Untraceable([path], "needs another trace for nearly every shape", subject.first_line(path)))
    for path, module in subject.modules.items() if subject.settings.sparse else ():
        if is_sparse(module):
            reasons.append(Untraceable([path], "has sparse gradients", subject.first_line(path)))
    if call.mode.caches_parametrizations and any(map(is_parametrized, subject.modules.values())):
        reasons.append(Untraceable([""], "runs under parametrize.cached()", root))
    for name, parameter in subject.settings.foreign.items():
        reasons.append(Untraceable([""], f"holds {name} as a {type(parameter).__name__}", root))
    if has_global_hooks():
        reasons.append(Untraceable([""], "runs under a global module hook", root))
    for leaf in leaves(call.structure):
        if isinstance(leaf, Constant) and is_sealed(leaf.value):
            reasons.append(Untraceable([""], f"takes {describe_sealed(leaf.value)}", root))
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in call.tensors):
        reasons.append(Untraceable([""], "takes a sparse or nested tensor", root))
    for source, what in snapshot.unguardable.items():
        reasons.append(Untraceable([""], f"holds {what} in {source}", root))
    for source in volatile:
        line = subject.first_line(source.path)
        reasons.append(Untraceable([source.path], f"has {source.attribute} changed again and again", line, [source]))
    paths = {id(module): path for path, module in subject.modules.items()}
    for path, module in list(subject.modules.items())[1:]:
        for name in HOOKS:
            for hook in vars(module)[name].values():
                # A library's hook in a layer may fill a collector that the eager code around it has set up.
                if (
                    "backward" in name
                    or subject.settings.is_layer
                    or (is_foreign(hook) and not only_requires_grad(hook))
                ):
                    # Whatever the hook can reach, it may change.
                    sources = snapshot.sharing(StateSource(path, name))
                    reached = [paths[id(m)] for m in snapshot.reaches[StateSource(path, name)] if id(m) in paths]
                    owners = {source.path for source in sources} | set(reached)
                    reasons.append(
                        Untraceable(owners, "has a hook", first_line(hook), sources - {StateSource(path, name)})
                    )
    return reasons


def _notes(opaque: dict[str, Untraceable]) -> list[str]:
    """The notes that say which modules run eagerly and why: one sentence for each line at fault."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in sorted(opaque.items()):
        groups.setdefault((reason.why, reason.line), []).append(path or "The whole model")
    return [
        f"{paths[0]}{f' (and {len(paths) - 1} more)' if len(paths) > 1 else ''} runs eagerly: it {why}, at {line}."
        for (why, line), paths in groups.items()
    ]
