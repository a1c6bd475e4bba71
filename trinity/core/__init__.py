"""The shared types and protocols: observations, drivers, models and sandboxes."""
