"""A model as lazy weights that give any range of rows, and the threads that compute them."""
