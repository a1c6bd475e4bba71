"""The shared words: observations, drivers, models and sandboxes."""
