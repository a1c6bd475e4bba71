"""The embedded provider: a model that runs in this process, through transformers."""
