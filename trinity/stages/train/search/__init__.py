"""What to try at a node, and whether to keep it."""
