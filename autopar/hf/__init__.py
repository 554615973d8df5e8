"""Hugging Face's `Trainer` and its subclasses, on autopar. Needs the `hf` extra."""

from .classes import Trainer, with_strategy

__all__ = ["Trainer", "with_strategy"]
