"""The gather family's loop nests for CUDA."""
