"""Accounting and scores, read from ledgers."""
