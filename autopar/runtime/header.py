"""Describes a call to the other ranks, so that they can trace it too."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import torch

from ..capture import Call
from ..capture.structure import Constant, Container, Leaf, Structure, unflatten
from ..errors import UsageError
from ..torch_compat.tensors import pytree

_PLAIN = (type(None), bool, int, float, str)


class Header:
    """Encodes a call as text, and decodes other ranks' calls.

    Plain values and containers travel as JSON. Anything else travels by name, and is looked up among this rank's.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[str, Any] = {}

    def describe(self, call: Call) -> str:
        tensors = [
            (shape, str(kind.dtype), kind.device.type == "cpu", kind.requires_grad, kind.layout is torch.channels_last)
            for shape, kind in zip(call.shapes, call.kinds)
        ]
        identities = list(map(id, call.tensors))  # a model may ask whether two arguments are one tensor
        return json.dumps([self._encode(call.structure), tensors, list(map(identities.index, identities))])

    def stand_in(self, description: str, like: Call) -> Call:
        """The described call, with tensors whose values are yet to come."""
        encoded, kinds, firsts = json.loads(description)
        tensors = [
            torch.empty(
                shape,
                dtype=getattr(torch, dtype.removeprefix("torch.")),
                device="cpu" if on_host else self._device,
                requires_grad=requires_grad,
                memory_format=torch.channels_last if channels_last else torch.contiguous_format,
            )
            for shape, dtype, on_host, requires_grad, channels_last in kinds
        ]
        tensors, structure = [tensors[first] for first in firsts], self._decode(encoded)
        args, kwargs = unflatten(tensors, structure)
        return replace(like, args=args, kwargs=kwargs, tensors=tensors, structure=structure)

    def _name(self, thing: Any, name: str) -> str:
        self._known[name] = thing
        return name

    def _encode(self, structure: Structure) -> Any:
        if isinstance(structure, Constant):
            value = structure.value
            if type(value) in _PLAIN:
                return ["value", value]
            if type(value) is torch.device and value == self._device:  # each rank has its own
                return ["device"]
            return ["named", self._name(value, getattr(value, "__qualname__", None) or repr(value))]
        if not isinstance(structure, Container):
            return ["tensor"]
        kind, children = structure.kind, [self._encode(child) for child in structure.children]
        if not isinstance(kind, type) and kind.type in (tuple, list):
            return [kind.type.__name__, None, children]
        if not isinstance(kind, type) and kind.type is dict and all(type(key) in _PLAIN for key in kind.context):
            return ["dict", kind.context, children]
        return ["object", self._name(kind, " ".join(repr(kind).split())), children]

    def _decode(self, encoded: Any) -> Structure:
        tag, *rest = encoded
        if tag == "tensor":
            return Leaf()
        if tag == "device":
            return Constant(self._device)
        if tag == "value":
            return Constant(rest[0])
        if tag in ("named", "object") and rest[0] not in self._known:
            raise UsageError(
                f"Another rank that works on this one's batch calls the model with {rest[0][:200]}, and this rank "
                f"never has. Ranks' arguments may differ only in tensors, numbers, strings, None, and lists, tuples "
                f"and dicts of them."
            )
        if tag == "named":
            return Constant(self._known[rest[0]])
        keys, children = rest[0], tuple(map(self._decode, rest[1]))
        if tag == "object":
            return Container(self._known[keys], children)
        items = [0] * len(children)
        sample = dict(zip(keys, items)) if tag == "dict" else items if tag == "list" else tuple(items)
        return Container(pytree.tree_structure(sample), children)
