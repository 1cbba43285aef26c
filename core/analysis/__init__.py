"""The commands that only read: inspect and compare."""
