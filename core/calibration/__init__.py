"""Recording the statistics of a running model's layers, and saving and loading them."""
