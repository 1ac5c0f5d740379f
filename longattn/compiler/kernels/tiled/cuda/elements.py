"""A thread's elements of one tile of scores, and the two paths through their arithmetic."""

from collections.abc import Callable
from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa.warp_cores import Cores

#: Up to this size of score, `scalars.fused_exp` is accurate enough for a 16-bit weight.
MODERATE = 256.0


def elements(cores: Cores) -> Any:
    return cu.each(cores.thread_rows, cores.thread_columns)


def choose_path(
    cores: Cores, exceptional: Expr, general: Callable[[], None], plain: Callable[[], None]
) -> None:
    """Take the plain path, which has no branch for an option, unless the warp is `exceptional`.

    float32 spends its time in the products, and has only the general path.
    """
    if cores.dtype in cu.PTX_HALVES:
        cu.branch(exceptional, general, plain)
    else:
        general()


def immoderate(count: int, score: Callable[[Expr], Expr]) -> Expr:
    """Tell whether any of `count` scores is too large for the plain path."""
    largest = cu.Variable(0.0, name="largest")
    with cu.unrolled(count) as i:
        largest.value = cu.maximum(largest.value, cu.call("float32", "fabsf", score(i)))
    return largest.value > MODERATE


def drop(cores: Cores, values: Array, kept: Array) -> None:
    """Zero what dropout drops. Behind a branch, weights would stay in registers twice over."""
    with elements(cores) as (r, c):
        bit = kept[r] & (cu.const(1, "uint32") << cu.cast(c, "uint32"))
        values[r, c] = cu.select(bit != cu.const(0, "uint32"), values[r, c], 0)
