"""The embedded provider: transformers in this process."""
