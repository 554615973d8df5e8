"""Compiles the layers that eager code calls, each as a model of its own on this rank.

The eager path around them gathers their weights and reduces their gradients. So a layer's plan has only regions, and
one autograd node stands for it. Whenever that could differ from the layer's own forward, its own forward runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..capture import Call, Capture
from ..capture.eager.layers import Layer
from ..capture.state import Slot, substituted
from ..capture.structure import unflatten
from ..capture.tracing.subject import within
from ..ir import Plan, Region, Role
from ..ir.aten import owner
from ..ir.rewrite import regions_of
from ..ir.values import Key, Sizes
from ..strategy.options import recomputes_layers
from ..torch_compat.autograd import keeps_graph, without_pack_hook
from ..torch_compat.dynamo import unwrapped
from ..torch_compat.modules import parameters_of
from ..torch_compat.tracing import has_modes, is_batched
from .agreement import Planner
from .meeting import Batch
from .recomputed import RecomputedWeights
from .regions import Regions
from .replay import Replay
from .streams import Streams
from .validation import Validator

#: Makes a layer's validator from its planner, its path, and a function that returns its weights.
Validating = Callable[[Planner, str, Callable[[str], Tensor]], Validator]


class Layers:
    """The compiled layers of one model, by path."""

    def __init__(self, planner: Planner, regions: Regions, streams: Streams, validating: Validating) -> None:
        self._planner, self._regions, self._streams, self._validating = planner, regions, streams, validating
        self._modules = dict(planner.captures.settings.model.named_modules())
        #: Each module's own parameters. While eager code runs, the modules hold stand-ins.
        self._parameters = {id(module): dict(parameters_of(module)) for module in self._modules.values()}
        self._layers: dict[str, _Layer] = {}
        self._eager: set[type] = set()  # the classes of which one layer could not be compiled
        self._dynamo: dict[Callable[..., Any], Callable[..., Any]] = {}

    def history(self) -> list[str]:
        """What came of validating the layers."""
        return [f"{path}: {line}" for path, layer in self._layers.items() for line in layer.validator.history()]

    def run(self, place: Layer, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a layer's graph, or else its `forward`: through `torch.compile`, if the script has asked for that."""
        if layer_call := self._prepare(place, forward, args, kwargs):
            return layer_call()
        if place.fused and not has_modes():
            if forward not in self._dynamo:
                self._dynamo[forward] = torch.compile(forward)
            forward = self._dynamo[forward]
        return forward(*args, **kwargs)

    def _prepare(self, place: Layer, forward: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """Return the function that runs this call's graph, if it can have one."""
        path, module = place.path, self._modules[place.path]
        if type(unwrapped(module)) in self._eager or not self._is_worth_compiling(path) or has_modes():
            return None
        if path not in self._layers:
            self._layers[path] = self._layer(place, module, forward)
        layer = self._layers[path]
        if layer.forward != forward:
            return None
        call = layer.call_of(args, kwargs)
        if not (all(map(_is_ordinary, call.tensors)) and layer.has_its_weights()):
            return None
        if (prepared := layer.prepare(call)) is None:
            self._eager.add(type(unwrapped(module)))
            return None
        (_, capture, sizes), plan = prepared
        return functools.partial(_LayerCall(layer, capture, plan, self._regions, self._streams).output, call, sizes)

    def _is_worth_compiling(self, path: str) -> bool:
        """False of a module without parts, and of one in or around a module that is meant to run eagerly."""
        settings = self._planner.captures.settings
        eager = (*settings.opaque, *settings.distrusted, *settings.foreign)
        named = (within(path, top) or within(top, path) for top in eager)
        return next(self._modules[path].children(), None) is not None and not any(named)

    def _layer(self, place: Layer, module: nn.Module, forward: Callable[..., Any]) -> _Layer:
        places: dict[int, _Weight] = {}
        for prefix, inner in module.named_modules():
            for name, parameter in self._parameters.get(id(inner), {}).items():
                if parameter is not None:
                    weight = places.setdefault(id(parameter), _Weight(f"{prefix}.{name}".lstrip("."), parameter, []))
                    weight.slots.append(Slot(parameters_of(inner), name))
        weights = {weight.name: weight for weight in places.values()}
        with _holding_parameters(weights):
            parameters = {name: each.parameter for name, each in weights.items()}
            planner = self._planner.for_layer(place.path, forward, parameters, place.fused)
        return _Layer(place.path, forward, weights, planner, self._validating)


class _Weight(NamedTuple):
    """A parameter of a layer, by its name in there, and the places that hold it or its stand-in."""

    name: str
    parameter: nn.Parameter
    slots: list[Slot]


def _holding_parameters(weights: Mapping[str, _Weight]) -> contextlib.AbstractContextManager[None]:
    return substituted([(slot, weight.parameter) for weight in weights.values() for slot in weight.slots])


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether a graph may take this argument. The caller may count on strides that results have from an activation."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return not tensor.requires_grad or tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


class _Layer:
    """One layer's captures and their plans."""

    def __init__(
        self,
        path: str,
        forward: Callable[..., Any],
        weights: Mapping[str, _Weight],
        planner: Planner,
        validating: Validating,
    ) -> None:
        self.forward, self.planner, self._weights = forward, planner, weights
        self._lent: dict[str, Tensor] = {}
        #: Recomputation saves inputs that eager code would not, and so may write over. None until a backward tells.
        self.copies_inputs: bool | None = None
        self._plans: WeakKeyDictionary[Capture, Plan | None] = WeakKeyDictionary()
        self.validator = validating(planner, path, lambda name: self._lent[name].detach())

    def stand_ins(self) -> dict[str, Any]:
        """The weights that the layer has been lent."""
        return {name: weight.slots[0].get() for name, weight in self._weights.items()}

    def has_its_weights(self) -> bool:
        """False if `functional_call`, or the like, has lent it tensors of other types than its parameters'."""
        dtype = self.planner.captures.settings.compute_dtype
        for weight in self._weights.values():
            lent, own = weight.slots[0].get(), weight.parameter
            expected = own.shape, dtype if dtype and own.is_floating_point() else own.dtype
            if not isinstance(lent, Tensor) or (lent.shape, lent.dtype) != expected:
                return False
        return True

    def call_of(self, args: Any, kwargs: Any) -> Call:
        return Call.of(args, kwargs, self.stand_ins(), self.planner.captures.settings.device.type)

    @contextlib.contextmanager
    def as_a_model(self) -> Iterator[None]:
        """A block in which the layer is as capture expects a model to be."""
        self._lent = self.stand_ins()
        try:
            with _holding_parameters(self._weights):
                yield
        finally:
            self._lent = {}

    def prepare(self, call: Call) -> tuple[Batch, Plan] | None:
        """Return a call's validated capture and its plan, or None if it must run eagerly."""
        self.validator.count_call()
        with self.as_a_model(), without_pack_hook():
            capture, sizes = self.planner.capture(call)
            if capture not in self._plans:
                self._plans[capture] = self.planner.outline(capture) if _is_self_contained(capture) else None
            batch, plan = Batch(call, capture, sizes), self._plans[capture]
            if plan is None or self.validator.validate(batch, plan):
                return None
        self.validator.count_use(capture)
        return batch, plan


def _is_self_contained(capture: Capture) -> bool:
    """Whether one autograd node can stand for a capture: its outputs are new and unrelated, and backward is torch's.

    Only one output may have a gradient, since eager code could run a backward for each.
    """
    outputs = [node for key, node in capture.trace.results.items() if key.role is Role.OUTPUT]
    aliases = any(owner(node).op == "placeholder" for node in outputs) or len(set(map(owner, outputs))) < len(outputs)
    related = aliases or capture.kinship.sources or capture.kinship.views or sum(capture.differentiable) > 1
    return not (
        capture.opaque or related or capture.kinship.retained or capture.trace.custom_backward or capture.freezes
    )


class _LayerCall:
    """One call of a compiled layer."""

    def __init__(self, layer: _Layer, capture: Capture, plan: Plan, regions: Regions, streams: Streams) -> None:
        self._layer, self._capture, self._regions, self._streams = layer, capture, regions, streams
        self._replay: Replay | None = None  # it holds the inputs, so backward drops it
        self._recomputes, self._recomputed = recomputes_layers(plan.strategy), RecomputedWeights({})
        self._forward, self._backward = regions_of(plan.programs[0].forward), regions_of(plan.programs[0].backward)

    def output(self, call: Call, sizes: Sizes) -> Any:
        """Run forward, and return its result, joined to autograd."""
        capture, operands = self._capture, self._capture.operands(call, sizes)
        assert capture.output
        if self._backward:
            self._replay = Replay(capture, call, operands, expected=True)
        given = operands | {Key(Role.WEIGHT, name): weight for name, weight in self._layer.stand_ins().items()}
        leaves = {key: tensor for key, tensor in given.items() if isinstance(tensor, Tensor)}
        return unflatten(_Compiled.apply(self, given, list(leaves), *leaves.values()), capture.output, sizes)

    def forward(self, ctx: Any, given: Mapping[Key, Any]) -> list[Tensor]:
        """Run forward, and leave on autograd's context what backward needs."""
        capture = self._capture
        values = self._run(self._forward, {k: v.detach() if isinstance(v, Tensor) else v for k, v in given.items()})
        outputs = [values[Key(Role.OUTPUT, str(index))].detach() for index in range(len(capture.differentiable))]
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, capture.differentiable) if not flag))
        if self._replay:
            self._replay.finish()
            read = {value.key for region in self._backward for value in region.operands}
            needed = {
                key: given.get(key, value) for key, value in values.items() if key in read or key.role is Role.WEIGHT
            }
            # The graph itself writes to some buffers, so autograd must not watch those.
            saved = {key: t for key, t in needed.items() if isinstance(t, Tensor) and key not in capture.written}
            if self._recomputes and self._layer.copies_inputs is not False:
                saved |= {key: t.clone() for key, t in saved.items() if key.role is Role.INPUT and t.requires_grad}
            if self._recomputes:
                self._recomputed = RecomputedWeights(_weights_among(saved))
            ctx.saved_keys, ctx.others = list(saved), {key: needed[key] for key in needed.keys() - saved.keys()}
            ctx.save_for_backward(*saved.values())
        return outputs

    def backward(self, ctx: Any, keys: Sequence[Key], tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the operands with these keys."""
        values, replay = dict(zip(ctx.saved_keys, ctx.saved_tensors)) | ctx.others, self._replay
        assert replay
        self._replay = replay if keeps_graph() else None
        wanted = [
            Key(Role.GRADIENT, k.name) if k.role is Role.WEIGHT else Key(Role.INPUT_GRADIENT, str(k)) for k in keys
        ]
        self._layer.validator.note_tangents(self._capture, [i for i, each in enumerate(tangents) if each is not None])
        self._layer.copies_inputs = self._layer.copies_inputs or replay.is_edited()
        self._recomputed.refuse_edits(_weights_among(values), self._streams)
        if torch.is_grad_enabled() or any(each is not None and is_batched(each) for each in tangents):
            needed = [key for key, flag in zip(wanted, ctx.needs_input_grad[3:]) if flag]
            creates_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                weights = {name: t.view_as(t) for name, t in _weights_among(values).items()}
                with self._layer.as_a_model():
                    found = replay.gradients(weights, needed, tangents, creates_graph)
        else:
            values = {key: value.detach() if isinstance(value, Tensor) else value for key, value in values.items()}
            values |= {Key(Role.TANGENT, str(i)): t if t is None else t.contiguous() for i, t in enumerate(tangents)}
            found = self._run(self._backward, values)
        return [found.get(key) for key in wanted]

    def _run(self, regions: Sequence[Region], values: dict[Key, Any]) -> dict[Key, Any]:
        with torch.autocast(self._capture.settings.device.type, enabled=False):
            for region in regions:
                results = self._regions.run(region, [values[value.key] for value in region.operands], None)
                values |= {value.key: result for value, result in zip(region.results, results)}
        return values


def _weights_among(values: Mapping[Key, Any]) -> dict[str, Tensor]:
    return {key.name: tensor for key, tensor in values.items() if key.role is Role.WEIGHT}


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _LayerCall, given: Mapping[Key, Any], keys: list[Key], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.keys = call, keys
        ctx.set_materialize_grads(False)
        return tuple(call.forward(ctx, given))

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.call.backward(ctx, ctx.keys, tangents)
