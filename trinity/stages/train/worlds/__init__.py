"""Worlds: model-made cases to practise on, and the audits that they must pass."""
