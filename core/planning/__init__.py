"""The steps that give each layer a format: quantize, dequantize, convert and their helpers."""
