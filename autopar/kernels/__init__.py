"""Attention on some of a sequence's queries and keys, put together from calls of torch's fused kernels."""
