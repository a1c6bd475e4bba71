"""The model providers."""
