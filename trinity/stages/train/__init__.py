"""Train: build worlds, evolve modules, keep what passes the gate."""
