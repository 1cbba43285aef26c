"""Errors, limits, dtypes and name patterns. Nothing here knows about models or reads a file."""
