"""Harnesses: what they are made of, how they wrap a model, and how they are exported and served."""
