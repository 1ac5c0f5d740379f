"""Generators of the CPU kernels."""
