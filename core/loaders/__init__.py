"""The programs that open an output: what they load quantized, and what they get wrong."""
