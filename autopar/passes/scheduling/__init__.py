"""Passes that decide when collectives start and end, and when values are freed."""
