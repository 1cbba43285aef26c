"""Measuring a running model, and quantizing with what was measured."""
