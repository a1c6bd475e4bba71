"""Discover: from the project's task list to a handoff."""
