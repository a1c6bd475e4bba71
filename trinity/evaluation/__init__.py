"""Which cases may be tested, and what a test shows."""
