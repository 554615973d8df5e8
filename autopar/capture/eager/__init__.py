"""Runs the modules that cannot be traced, in the middle of a graph."""
