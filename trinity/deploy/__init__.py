"""Exports and teams at work outside any run, with no ledger and no cap."""
