"""GPUs: identifying them, and how each multiplies the formats."""
