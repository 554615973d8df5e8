"""Takes a call of the model through capture and the passes, to a plan."""
