"""The functions that take or give torch tensors. Every module here imports torch."""
