"""Finds where a graph's tensors have the positions of a sequence, from the factors of its ops."""
