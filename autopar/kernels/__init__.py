"""Operators for one rank's share of attention, and for routing tokens, put together from torch's kernels."""
