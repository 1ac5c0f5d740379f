"""Launch code for the CUDA kernels."""
