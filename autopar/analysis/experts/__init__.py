"""Finds where a graph routes tokens to experts."""
