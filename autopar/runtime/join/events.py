"""What a rank that still trains tells the joined ranks before it needs them, as JSON data."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..sharded import ShardedTensor
from ..sharded.calls import OperatorCall
from ..sharded.tensor import ShardedBase

#: The largest plain operand that is sent to the joined ranks.
MAX_ELEMENTS = 4096
#: The attributes that `GradScaler` gives a fused optimizer for one step.
SCALER_ATTRIBUTES = ("grad_scale", "found_inf")

Event = dict[str, Any]


class Unrepeatable(Exception):
    """Raised for a value that a joined rank could not rebuild."""


def obstacle(what: str) -> Event:
    """The event for something that a joined rank cannot take part in."""
    return {"kind": "obstacle", "what": what}


class Codec:
    """Encodes operands. A weight or a gradient goes by its name, and a small plain tensor by its values."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], device: torch.device) -> None:
        self._parameters, self._device = parameters, device

    def operator(self, call: OperatorCall) -> Event:
        known: dict[int, Any] = {}
        for name, parameter in self._parameters.items():
            for role, tensor in (("weight", parameter), ("gradient", parameter.grad)):
                if isinstance(tensor, ShardedTensor):
                    known[id(tensor.local)] = {role: name}
        if not any(isinstance(tensor, ShardedBase) for tensor in call.written()):  # joined ranks only lend their parts
            large = (t for t in call.tensors() if not isinstance(t, ShardedBase) and t.numel() > MAX_ELEMENTS)
            known |= {id(t): {"zeros": [list(t.shape), self._encode(t.dtype, {}), t.is_cpu]} for t in large}
        try:
            operands = self._encode([list(call.args), call.kwargs], known)
        except Unrepeatable:
            return obstacle(
                f"`{call.op.name}` on a view or a copy of a sharded tensor, or that writes one from a large plain one"
            )
        return {"kind": "operator", "name": str(call.op.func), "operands": operands}

    def step(self, index: int, optimizer: torch.optim.Optimizer) -> Event:
        groups = [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups]
        scaling = {name: vars(optimizer)[name] for name in SCALER_ATTRIBUTES if name in vars(optimizer)}
        try:
            return {"kind": "step", "optimizer": index, "settings": self._encode([groups, scaling], {})}
        except Unrepeatable:
            return obstacle("a step of an optimizer whose groups hold more than numbers")

    def _encode(self, value: Any, known: Mapping[int, Any]) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, ShardedTensor) and id(value.local) in known:
            return known[id(value.local)]
        if isinstance(value, Tensor) and id(value) in known:
            return known[id(value)]
        if isinstance(value, Tensor) and not isinstance(value, ShardedBase) and value.numel() <= MAX_ELEMENTS:
            return {"tensor": [value.tolist(), self._encode(value.dtype, known), value.is_cpu]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [self._encode(item, known) for item in value]}
        if isinstance(value, dict):
            return {"dict": {key: self._encode(item, known) for key, item in value.items()}}
        raise Unrepeatable

    def decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        ((tag, body),) = encoded.items()
        match tag:
            case "weight":
                return self._parameters[body]
            case "gradient":
                return self._parameters[body].grad
            case "tensor" | "zeros":
                make: Any = torch.tensor if tag == "tensor" else torch.zeros
                return make(body[0], dtype=self.decode(body[1]), device="cpu" if body[2] else self._device)
            case "dtype":
                return vars(torch)[body]
            case "dict":
                return {key: self.decode(item) for key, item in body.items()}
        return (list if tag == "list" else tuple)(map(self.decode, body))


def operator_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)
