"""Passes that cut the traced graph into stages and regions, and put those in a schedule's order."""
