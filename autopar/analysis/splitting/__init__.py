"""Finds how a group of ranks can split a model's layers, from the factors of its ops and not from its names."""
