"""The functions that take or return torch tensors. Every module here imports torch."""
