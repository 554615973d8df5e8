"""Passes that split layers among the members of a tensor group, and hide the transfers that this takes."""
