"""Predictions of time and memory, and the searches that use them."""
