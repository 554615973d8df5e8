"""Holds each capture against the eager model, on the user's own batch, before that batch is trained on."""

from .validator import Validator

__all__ = ["Validator"]
