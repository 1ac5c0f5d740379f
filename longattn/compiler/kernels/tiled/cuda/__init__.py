"""The tiled family's loop nests for CUDA."""
