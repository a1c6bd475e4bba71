"""What a run's result means, and what to do next."""
