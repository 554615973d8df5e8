"""Records the Python state that a trace read, so that a later call can tell whether the trace still holds."""
