"""The commands of `python -m longattn`, and the files that they read."""
