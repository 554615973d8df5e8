"""Passes that make optimizer state, weights and saved activations wait in host memory."""
