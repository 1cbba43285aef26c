"""Lazy weights that can produce any range of their rows, and the threads that compute them."""
