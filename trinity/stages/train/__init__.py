"""Train: propose changes to the harness, and keep those that the protocol's rule accepts. Start at `loop.py`."""
