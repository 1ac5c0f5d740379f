"""The products' loop nests for CUDA."""
