"""The gather family's loop nests for the CPU."""
