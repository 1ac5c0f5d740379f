"""Exponentials, the soft cap and dropout, under the names that users' CUDA kernels import."""

from longattn.compiler import scoring
from longattn.compiler.ir import Expr
from longattn.compiler.isa import scalars
from longattn.compiler.isa.scalars import LN_2, LOG2_E, exp2, log2, tanh
from longattn.compiler.scoring import Dropout, mix

__all__ = ["LN_2", "LOG2_E", "Dropout", "exp2", "log2", "mix", "softcap", "tanh"]


def softcap(score: Expr, cap: Expr) -> tuple[Expr, Expr]:
    """Return the capped score and its derivative, for a positive `cap`."""
    return scoring.soft_cap(scalars, score, cap, 1.0 / cap)
