"""Measuring the error of a model's output by running it. This needs torch."""
