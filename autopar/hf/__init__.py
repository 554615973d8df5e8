"""Hugging Face's `Trainer`, on autopar. Needs the `hf` extra."""

from .trainer import Trainer

__all__ = ["Trainer"]
