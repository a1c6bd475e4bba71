"""Analyse: from failures to a capability tree."""
