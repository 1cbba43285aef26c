"""A small language for vector kernels. Only this package uses numba's and llvmlite's internals."""
