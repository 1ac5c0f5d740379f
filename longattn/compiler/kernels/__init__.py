"""The kernels, by family. Each has a loop nest for the CPU and one for CUDA."""
