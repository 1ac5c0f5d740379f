"""Launch code for the CPU kernels."""
