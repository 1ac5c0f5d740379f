"""`Vectors`, under the name that users' kernels import."""

from longattn.compiler.ir import Where
from longattn.compiler.isa.vectors import Vectors

__all__ = ["Vectors", "Where"]
