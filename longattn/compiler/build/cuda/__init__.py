"""From a function to the CUDA library."""
