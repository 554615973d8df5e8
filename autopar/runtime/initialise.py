"""Gives memory and first values to a model that was built on the meta device.

Every rank runs the model's own initialiser from one seed. A sharded parameter keeps this rank's rows of each random
fill, so the values depend on neither the number of ranks nor the strategy.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from ..capture.state import HostRandomness, Slot, tensor_slots
from ..distributed.control.plane import ControlPlane
from ..errors import UninitialisedError
from ..torch_compat.modules import own_initialiser, parameters_of
from ..torch_compat.tensors import version_of
from .constructors import constructor_of, is_transformers_model
from .sharded import ShardedTensor
from .unrepeated import Audit, Constructors

_NAMES_SHOWN = 12

#: For each layer, the tied tensors that take the place of its stand-ins before its parents' initialisers run.
Ties = dict[nn.Module, list[tuple[Slot, Tensor]]]


def blank(like: Tensor, device: torch.device) -> Tensor:
    """Make a tensor filled with a mark, such as NaN, that shows where nothing has written to it."""
    return torch.full(like.shape, _mark(like.dtype), dtype=like.dtype, device=device)


def _mark(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return True if dtype is torch.bool else torch.iinfo(dtype).max - 18  # the maximum itself is a common first value


def _slots(model: nn.Module) -> dict[str, Slot]:
    """Every place that holds a parameter, a buffer or a tensor attribute. A tied tensor is in several."""
    modules = dict(model.named_modules())
    parameters = {
        f"{path}.{name}".lstrip("."): Slot(parameters_of(module), name)
        for path, module in modules.items()
        for name, parameter in parameters_of(module).items()
        if parameter is not None
    }
    return parameters | tensor_slots(modules)


def meta_tensors(model: nn.Module) -> list[str]:
    return [name for name, slot in _slots(model).items() if slot.get().is_meta]


class Initialiser:
    """Gives a model's meta tensors their first values.

    Making it gives blank memory to buffers and tensor attributes. `Weights.place` does that for parameters.
    """

    def __init__(self, model: nn.Module, device: torch.device, control: ControlPlane) -> None:
        self._model, self._device, self._control = model, device, control
        self._slots, self._meta = _slots(model), meta_tensors(model)
        self.had_meta_tensors = bool(self._meta)
        self._read: Constructors = functools.cache(constructor_of)
        self._unset, self._tied_early = self._audit() if self._meta else ([], [])
        stored = {id(value) for value in model.state_dict(keep_vars=True).values()} if self._meta else set()
        self._loadable = {name for name in self._meta if id(self._slots[name].get()) in stored}
        made: dict[Tensor, Tensor] = {}
        for name in self._meta:
            tensor = self._slots[name].get()
            if not isinstance(tensor, nn.Parameter):
                self._slots[name].set(made.setdefault(tensor, blank(tensor, device)))
        self._untouched = {tensor: version_of(tensor) for tensor in made.values()}

    def _audit(self) -> tuple[list[str], list[str]]:
        adapters = _adapter_parameters(self._model)
        names = [name for name in self._meta if self._slots[name].get() not in adapters]
        audit = Audit(self._model, self._slots, names, self._read)
        with seeded(0, torch.device("cpu")), torch.no_grad(), torch.device("meta"), self._writing_only(()):
            return audit.unrepeated(_take_step), audit.tied_before_filled()

    def run(self) -> None:
        """Collective: run the model's initialisers. The parameters must be placed first."""
        if not self._meta:
            return
        model = self._model
        adapters = _adapter_parameters(model)
        own = [name for name in self._meta if self._slots[name].get() not in adapters]
        # A tied tensor gets the values of the module that a constructor took it from. Failing that, of the first that
        # holds it, as an embedding comes before its head.
        sources = {
            f"{path}.{source}".lstrip(".")
            for path, module in model.named_modules()
            for source in self._read(type(module)).tie_sources
        }
        first = {self._slots[name].get(): name for name in sorted(reversed(own), key=sources.__contains__)}.values()
        ties: Ties = {}
        for name in self._tied_early:
            slot = self._slots[name]
            ties.setdefault(model.get_submodule(name.rpartition(".")[0]), []).append((slot, slot.get()))
        seed = self._control.all_gather_object("compile", int(torch.randint(2**32, (), device="cpu")), [0])[0]
        with seeded(seed, self._device), torch.no_grad(), self._device:
            with self._writing_only(set(first)):
                self._initialise(model, ties, trust_models=True)
            if left := self._blank(own):  # what a transformers model leaves to its layers' constructors
                with self._writing_only(set(left)):
                    self._initialise(model, {}, trust_models=False)
            with self._writing_only(set(self._meta) - set(own)):
                _initialise_lora(model)
            for tensor in (self._slots[name].get() for name in self._unset):
                tensor.fill_(_mark(tensor.dtype))
                self._untouched[tensor] = version_of(tensor)
        left = self._blank(self._meta)
        if set(left) - set(self._unset) - self._loadable:
            raise UninitialisedError(
                f"The model was built on the meta device, and nothing initialised {_listed(left)}. Fill each in "
                "place in its module's reset_parameters() (in a transformers model, in _init_weights), or create it "
                f"with a real device, as device='{self._device.type}'. Then build the model again."
            )
        self._unset = left  # a checkpoint or the script may yet fill them

    def note_values(self) -> None:
        """Collective, while any tensor awaits its values: find out which still do."""
        if self._unset:
            self._unset = self._blank(self._unset)

    def require_values(self) -> None:
        """Collective, while any tensor awaits its values: raise if one still does."""
        self.note_values()
        if self._unset:
            raise UninitialisedError(
                f"The model was built on the meta device, and {_listed(self._unset)} have no values yet: a constructor "
                "or the script set them in a way that compile cannot repeat. Move that code into the module's "
                "reset_parameters() (in a transformers model, into _init_weights). Or fill them after compile, with "
                "autopar.load or torch.nn.init."
            )

    def _initialise(self, module: nn.Module, ties: Ties, trust_models: bool) -> None:
        """Run a module's initialisers: children first, as constructors run, so that a parent may overrule them."""
        if trust_models and is_transformers_model(type(module)):
            for inner in module.modules():
                vars(inner).pop("_is_hf_initialized", None)  # set if transformers has initialised the meta tensors
            module.initialize_weights()  # type: ignore[operator]
            return
        for child in module.children():
            self._initialise(child, ties, trust_models)
        for step in self._read(type(module)).steps:
            _take_step(module, step)
        for slot, tensor in ties.get(module, ()):
            if slot.get().is_meta:
                slot.set(tensor)

    @contextlib.contextmanager
    def _writing_only(self, names: Collection[str]) -> Iterator[None]:
        """Put stand-ins in all slots but `names`: an initialiser fills whole modules, whatever they hold already."""
        before = {name: slot.get() for name, slot in self._slots.items()}
        for name, tensor in before.items():
            if name in names:
                vars(tensor).pop("_is_hf_initialized", None)
            elif isinstance(tensor, nn.Parameter):
                stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                self._slots[name].set(nn.Parameter(stand_in, tensor.requires_grad))
            else:
                self._slots[name].set(tensor.clone())
        try:
            yield
        finally:
            for name, tensor in before.items():
                new = self._slots[name].get()
                if name in names and new is not tensor and not new.is_meta:  # assigned, rather than filled
                    tensor.copy_(new)
                self._slots[name].set(tensor)

    def _blank(self, names: list[str]) -> list[str]:
        """Collective: name those of these tensors in which any rank holds an element that nothing has written."""
        flags = sum(self._is_blank(self._slots[name].get()) << index for index, name in enumerate(names))
        flags = self._control.check_equal("the initialisation of a meta model", flags=flags).result()
        return [name for index, name in enumerate(names) if flags >> index & 1]

    def _is_blank(self, tensor: Tensor) -> bool:
        local = tensor.settled() if isinstance(tensor, ShardedTensor) else tensor
        if local.is_floating_point() or local.is_complex():
            return bool(local.isnan().any())
        marked = local == _mark(local.dtype)
        if local.element_size() > 2:
            return bool(marked.any())
        # In a narrow type the mark is a likely value too, so it counts only if no write was seen.
        return bool(marked.numel() and marked.all()) and self._untouched.get(tensor, version_of(tensor)) == version_of(
            tensor
        )


def _take_step(module: nn.Module, step: str | None) -> None:
    if step is not None:
        module.apply(getattr(module, step))
    # Looked up on the class, since wrappers pass unknown attributes on to the model within.
    elif reset := own_initialiser(type(module)):
        reset(module)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _adapter_parameters(model: nn.Module) -> set[Tensor]:
    """Find the parameters of PEFT's adapters.

    Those look like ordinary layers, but must start so that they leave the model's output unchanged.
    """
    return {
        parameter
        for module in model.modules()
        for name in vars(module).get("adapter_layer_names", getattr(type(module), "adapter_layer_names", ()))
        if isinstance(adapters := getattr(module, name, None), nn.Module)
        for parameter in adapters.parameters()
    }


def _initialise_lora(model: nn.Module) -> None:
    configs = {
        name: config for module in model.modules() for name, config in vars(module).get("peft_config", {}).items()
    }
    for module in model.modules():
        if reset := getattr(type(module), "reset_lora_parameters", None):
            for name, config in configs.items():
                if (how := getattr(config, "init_lora_weights", None)) in (True, "gaussian"):
                    reset(module, name, how)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of torch, Python and NumPy for a block.

    Each rank's own random state comes back afterwards: dropout must not become the same on all.
    """
    host, accelerated = HostRandomness(), device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerated:
            torch.get_device_module(device).manual_seed(seed)
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed)
        try:
            yield
        finally:
            host.restore()
