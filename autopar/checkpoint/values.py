"""Nested Python values as JSON, each with its type, so that nothing is ever pickled."""

from __future__ import annotations

import base64
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from .tensorfile import memory_of, tensor_of

#: A name, and the keys and indices that lead from it to a value.
Where = tuple[Any, ...]

MAX_DEPTH = 100
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_TEXTS: dict[str, Any] = {"float": float, "complex": complex, "device": torch.device, "Path": Path}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def describe(where: Where) -> str:
    return str(where[0]) + "".join(f"[{step!r}]" for step in where[1:])


def encode(value: Any, where: Where, keep: Callable[[Tensor, Where], str]) -> Any:
    """Turn a value into JSON data. `keep` takes each tensor, and returns the key under which it will be stored."""
    kind, name, numpy = type(value), type(value).__name__, sys.modules.get("numpy")
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if len(where) > MAX_DEPTH:
        raise CheckpointError(f"{describe(where[:3])} contains itself, or is nested more than {MAX_DEPTH} deep.")

    def items() -> list[Any]:
        return [encode(item, (*where, index), keep) for index, item in enumerate(value)]

    def pairs() -> list[Any]:
        return [[encode(key, (*where, key), keep), encode(item, (*where, key), keep)] for key, item in value.items()]

    if kind is list:
        return items()
    if isinstance(value, Tensor):
        return {"tensor": [keep(value, where), value.device.type]}
    if kind is _SEQUENCES.get(name):
        return {name: items()}
    if kind is _MAPPINGS.get(name):
        return {name: pairs()}
    if kind is _TEXTS.get(name):
        return {name: str(value)}
    if isinstance(value, Path):
        return {"Path": str(value)}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {name: [value.default_factory.__name__, pairs()]}
    if kind is deque:
        return {name: [items(), value.maxlen]}
    if kind is range:
        return {name: [value.start, value.stop, value.step]}
    if kind is bytes:
        return {name: base64.b64encode(value).decode()}
    if kind is torch.dtype:
        return {name: str(value).removeprefix("torch.")}
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufcmMSU":
        shape = list(value.shape) if kind is numpy.ndarray else None
        return {"numpy": [value.dtype.str, shape, keep(tensor_of(value.tobytes()), where)]}
    advice = "its state_dict()" if hasattr(value, "state_dict") else "numbers, strings, tensors, lists and dicts"
    raise CheckpointError(
        f"{describe(where)} is a {kind.__module__}.{kind.__qualname__}, which only pickle could store, and "
        f"checkpoints hold no pickles. Store {advice} instead."
    )


def decode(tree: Any, fetch: Callable[[str, str], Tensor]) -> Any:
    """Rebuild a value that `encode` turned into JSON data.

    `fetch` returns a tensor, given its key and the type of device that it was on.
    """
    if isinstance(tree, list):
        return [decode(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((name, body),) = tree.items()
    if name in _SEQUENCES:
        return _SEQUENCES[name](decode(body, fetch))
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(decode(body, fetch)))
    if name in _TEXTS:
        return _TEXTS[name](body)
    match name:
        case "tensor":
            return fetch(*body)
        case "defaultdict":
            return defaultdict(_FACTORIES[body[0]], decode(body[1], fetch))
        case "deque":
            return deque(decode(body[0], fetch), body[1])
        case "range":
            return range(*body)
        case "bytes":
            return base64.b64decode(body)
        case "dtype" if isinstance(dtype := vars(torch).get(body), torch.dtype):
            return dtype
        case "numpy":
            import numpy

            dtype, shape, key = body
            data = bytearray(memory_of(fetch(key, "cpu")))
            array = numpy.frombuffer(data, dtype) if numpy.dtype(dtype).itemsize else numpy.zeros(1, dtype)  # ""
            return array[0] if shape is None else array.reshape(shape)
    raise ValueError(f"{name!r} is no kind of value")
