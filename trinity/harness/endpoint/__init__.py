"""A harness behind an HTTP endpoint, for the user's own agent: in runs, and in production."""
