"""The model as capture sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UsageError
from ...torch_compat.dynamo import COMPILED_CALL, asks_for_inductor
from ...torch_compat.modules import HOOKS, WEIGHT_CACHES, parameters_of
from ..call import Call, batch_of
from ..guards.snapshot import Snapshot
from ..precision import cast_floats
from ..state import Slot, StateSource, tensor_slots
from ..structure import Constant, leaves
from ..untraceable import Untraceable, first_line
from .origins import find_layers


@dataclass(frozen=True)
class Settings:
    """What stays the same for all captures of a model."""

    model: nn.Module
    forward: Callable[..., Any]  # the model's own
    parameters: dict[str, nn.Parameter]
    device: torch.device
    loss_fn: Callable[[Any, Any], Tensor] | None = None
    compute_dtype: torch.dtype | None = None
    opaque: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()  # modules that must start a block
    outputs: tuple[str, ...] = ()  # if there are any, a training call returns only these fields and its scalars
    #: None, unless some integer arguments change. Then: the positions of those that are symbols.
    lifted: tuple[int, ...] | None = None
    restless_arguments: bool = False
    restless_sizes: tuple[str, ...] = ()  # modules that need another trace for nearly every shape
    sparse: frozenset[str] = frozenset()  # the weights that get sparse gradients
    pipelined: bool = False  # backward is traced for the loss alone
    splits: bool = False  # the number of rows is a symbol, even in a trace that is not symbolic
    distrusted: tuple[str, ...] = ()  # modules that validation has found to be compiled wrongly
    is_layer: bool = False  # eager code calls this "model", which is traced whole or not at all
    fuses: bool = False  # the script has given the whole model to `torch.compile`
    wide_tangents: bool = False  # the script gives a gradient to a wide output, such as the logits
    stands_in: bool = False  # the CPU stands in for an accelerator, in a plan that is only costed
    #: The frozen parameters that only their own class can read. They are not among `parameters`, and stay as they are.
    foreign: Mapping[str, nn.Parameter] = field(default_factory=dict)


class Subject:
    """The model's modules, and the places that hold its tensors, at the time of one capture."""

    #: The root's hooks run around the compiled forward, and these attributes are ours.
    skip = frozenset(StateSource("", name) for name in (*HOOKS, "forward", "no_sync"))
    #: So are these, unless the model had them before `compile`.
    added = frozenset(StateSource("", name) for name in ("join", "generate", "save_pretrained", "__reduce_ex__"))

    def __init__(self, settings: Settings, call: Call) -> None:
        self.settings, self.forward = settings, settings.forward
        self.device, self.compute_dtype = settings.device, settings.compute_dtype
        self.modules = dict(settings.model.named_modules())
        self.layers = set() if settings.is_layer else find_layers(self.modules) | set(settings.cuts)
        #: The modules that the script has given to `torch.compile`, and those inside them.
        tops = [""] if settings.fuses else [path for path, module in self.modules.items() if asks_for_inductor(module)]
        self.fused = {path for path in self.modules if any(within(path, top) for top in tops)}
        self._compiled_in_place = [path for path, module in self.modules.items() if vars(module).get(COMPILED_CALL)]
        self.writes_weights = False  # an attempt at tracing has found that forward does
        given = [leaf.value for leaf in leaves(call.structure) if isinstance(leaf, Constant)]
        given += (value for tensor in call.tensors for value in vars(tensor).values())
        self._others = {"<forward>": self.forward, "<loss_fn>": settings.loss_fn, "<arguments>": tuple(given)}
        self.snapshot = self.new_snapshot()
        self.state = tensor_slots(self.modules)
        self.real_state: dict[str, Tensor] = {name: slot.get() for name, slot in self.state.items()}
        self._state_names: dict[int, list[str]] = {}
        for name, tensor in self.real_state.items():
            self._state_names.setdefault(id(tensor), []).append(name)

        self._names = {id(parameter): name for name, parameter in settings.parameters.items()}
        known = self._names.keys() | map(id, settings.foreign.values())
        for name, parameter in settings.model.named_parameters():
            if id(parameter) not in known:
                raise UsageError(
                    f"The parameter {name} was added or replaced after autopar.compile, so ranks would not share it. "
                    f"Finish building the model first, and edit weights in place."
                )
        self.slots: dict[str, list[Slot]] = {name: [] for name in settings.parameters}
        for slot in self.snapshot.parameter_slots:
            if id(slot.get()) in self._names:
                self.slots[self._names[id(slot.get())]].append(slot)

    def new_snapshot(self) -> Snapshot:
        """The state that the model's code can reach, as it is now."""
        return Snapshot(self.modules, self.skip, self._others)

    def alike(self, path: str) -> list[str]:
        """The paths of all modules of this one's class; only its own, for the root or a `Sequential`.

        They become opaque together, since finding them one attempt at a time would take quadratic time.
        """
        cls = type(self.modules[path])
        if not path or cls is nn.Sequential:
            return [path]
        return [other for other, module in self.modules.items() if other and type(module) is cls]

    def names_of(self, state: str) -> list[str]:
        """All names of the buffer called `state`. The first stands for it in a graph."""
        return self._state_names[id(self.real_state[state])]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run what a call of the compiled model computes: the casts, forward, and `loss_fn` if there is one."""
        cast_args, cast_kwargs = cast_floats((args, kwargs), None if self.settings.is_layer else self.compute_dtype)
        output = self.forward(*cast_args, **cast_kwargs)
        return self.settings.loss_fn(output, batch_of(args, kwargs)) if self.settings.loss_fn else output

    def without_dynamo(self, path: str = "") -> list[tuple[Slot, Any]]:
        """What to substitute, so that calls of modules which `Module.compile` has changed can be intercepted."""
        paths = (inner for inner in self._compiled_in_place if inner and within(inner, path))
        return [(Slot(vars(self.modules[inner]), COMPILED_CALL), None) for inner in paths]

    def first_line(self, path: str) -> str:
        return first_line(self.modules[path].forward if path else self.forward)

    def blame_write(self, weight: str, path: str) -> Untraceable:
        """Note that the module at `path` writes to a weight. A graph would not keep that in order with its readers."""
        self.writes_weights = True
        return Untraceable([""], f"writes to a weight, {weight}", self.first_line(path))

    def weights_within(self, path: str) -> list[str]:
        """The weights that a module can reach: its own, and those of modules that it refers to."""
        if not path:
            return list(self.slots)
        reached = [self.modules[path]]
        reached += [m for source, found in self.snapshot.reaches.items() if within(source.path, path) for m in found]
        owned = {id(parameters_of(module)) for top in reached for module in top.modules()}
        return [name for name, slots in self.slots.items() if any(id(slot.container) in owned for slot in slots)]

    def layers_within(self, path: str) -> dict[str, list[str]]:
        """The layers inside a module, if it has several, each with the weights that nothing else holds.

        A layer without a matrix, such as a last norm, is too small to count. A recurrent one keeps references.
        """
        unshared: dict[int, list[str]] = {}
        for name, slots in self.slots.items():
            if len(slots) == 1 and name not in self.settings.sparse:
                unshared.setdefault(id(slots[0].container), []).append(name)
        found: dict[str, list[str]] = {}
        for layer, top in self.modules.items():
            if layer in self.layers and layer != path and within(layer, path):
                modules = (module for module in top.modules() if vars(module).keys().isdisjoint(WEIGHT_CACHES))
                # A module that two layers hold belongs to the first.
                own = [name for module in modules for name in unshared.pop(id(parameters_of(module)), ())]
                if any(self.settings.parameters[name].ndim > 1 for name in own):
                    found[layer] = own
        return found if len(found) > 1 else {}


def within(path: str, top: str) -> bool:
    return not top or path == top or path.startswith(top + ".")


def is_sparse(module: nn.Module) -> bool:
    """Whether a module gives its weight a sparse gradient."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
