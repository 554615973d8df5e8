"""Runs a pipeline's plans."""
