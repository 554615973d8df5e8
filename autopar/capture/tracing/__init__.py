"""Traces forward and backward under fake tensors, and normalises the graph."""
