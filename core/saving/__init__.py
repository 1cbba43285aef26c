"""Carrying out a plan: streaming it to the disk, and reporting what that cost."""
