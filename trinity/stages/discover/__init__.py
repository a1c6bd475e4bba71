"""Discover: from a topic, or a list of tasks, to a handoff."""
