"""The language of CUDA kernels."""
