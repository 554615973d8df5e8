"""Passes that deal a sequence's positions out among the members of a context group."""
