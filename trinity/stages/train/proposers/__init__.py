"""Proposers read a leader's losses and make a new candidate. `interface.py` says how to add one."""
