"""Moves tensors and control messages between ranks. Private."""
