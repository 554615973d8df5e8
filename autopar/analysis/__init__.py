"""Proves facts about a traced graph, and rewrites nothing."""
