"""Passes that place parameters on the mesh, and insert the collectives that this takes."""
