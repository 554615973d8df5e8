"""The control plane: ranks exchange small headers on the host, and learn of each other's faults."""
