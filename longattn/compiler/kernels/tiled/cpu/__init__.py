"""The tiled family's loop nests for the CPU."""
