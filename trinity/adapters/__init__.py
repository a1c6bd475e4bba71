"""Environments that an agent can play: drivers in their worker processes, and coded worlds in the sandbox."""
