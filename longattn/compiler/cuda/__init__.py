"""Generators of the CUDA kernels."""
