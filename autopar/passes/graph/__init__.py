"""Passes that rewrite the traced graph of ATen ops."""
