"""A torch device that stands for a GPU. docs/cuda.md says what it can and cannot show."""
