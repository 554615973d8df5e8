"""Notices the calls by which code between layers could tell a stand-in from the tensor that it stands for."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....torch_compat.tensors import IDENTITY_QUESTIONS
from .backward import inner_source

#: These see one autograd node where a layer has many, and new memory where it has returned a view.
_TELLING = {*IDENTITY_QUESTIONS, torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_WATCHING = {Tensor.register_hook, Tensor.retain_grad}


def tells_a_stand_in(function: Callable[..., Any], args: Any) -> bool:
    if function in _WATCHING:  # a stand-in's gradient lacks what the layer itself adds to it
        return inner_source(args[0]) is not None
    return function in _TELLING and not _is_asked_by_the_tracer()


def _is_asked_by_the_tracer() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("autopar.")
