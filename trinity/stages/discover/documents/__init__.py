"""Fetching untrusted documents, extracting their text, and finding passages and quotes in it."""
