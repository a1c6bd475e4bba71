"""Route: choose a harness for each task, then take the sealed test."""
