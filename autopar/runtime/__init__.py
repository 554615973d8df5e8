"""Executes plans. Private."""
