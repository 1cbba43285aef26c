"""Merging a LoRA into a model: lazily, a range of rows at a time, in float32."""
