"""The products' loop nests for the CPU."""
