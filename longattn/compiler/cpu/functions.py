"""`Vectors.exp`, `log` and `tanh` as functions of `(vectors, x)`, for users' kernels."""

from longattn.compiler.isa.elementary import exp, log, tanh

__all__ = ["exp", "log", "tanh"]
