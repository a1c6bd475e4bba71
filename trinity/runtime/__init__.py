"""Builds a project's models, workers and recorder, and hands them to a stage."""
