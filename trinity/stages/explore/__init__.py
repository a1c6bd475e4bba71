"""Explore: watch the bare agent."""
