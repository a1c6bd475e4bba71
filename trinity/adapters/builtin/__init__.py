"""The drivers that ship with Trinity."""
