"""Loading drivers, their worker processes and their conformance check."""
