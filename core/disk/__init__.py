"""Reading and writing bytes: input files, lazy tensors, small documents and atomic output."""
