"""Passes that turn a region's functional graph into the one that runs. Each variant of a region goes through them."""
