"""Runs the CUDA kernels on a CPU. docs/cuda.md says how, and what that can and cannot show."""
