"""Sparse attention for long sequences in PyTorch, compiled ahead of time."""

__version__ = "0.1.0"
