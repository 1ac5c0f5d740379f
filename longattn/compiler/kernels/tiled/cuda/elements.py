"""A thread's elements of one tile of scores, and the two paths through their arithmetic."""

from collections.abc import Callable
from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa.warp_cores import Cores
from longattn.compiler.kernels.tiled.cuda.visit import Products, Visit, bit_of

#: Up to this size of score, `scalars.fused_exp` is accurate enough for a 16-bit weight.
MODERATE = 256.0


def elements(cores: Cores) -> Any:
    return cu.each(cores.thread_rows, cores.thread_columns)


def choose_path(
    visit: Visit,
    exceptions: list[Expr],
    multiply: Products,
    rewrite: Callable[..., None],
    use: Callable[..., None],
) -> None:
    """Run `rewrite(kept, *products)`, which works in place, and then `use(*products)`.

    `kept` is None on the plain path, which a warp takes unless an exception holds for one of its
    threads. That path has no branch, so its exponentials overlap the products of `use`. float32
    spends its time in the products, and has only the general path.
    """
    cores = visit.rows.cores
    # Warps that multiply together may take different paths, but only between their products.
    joint = multiply() if cores.together > 1 else None

    def path(plain: bool) -> None:
        kept, products = None if plain else visit.kept(), joint or multiply()
        rewrite(kept, *products)
        if not joint:
            use(*products)

    if cores.dtype in cu.PTX_HALVES:
        cu.branch(cu.warp_any(cu.any_of(*exceptions)), lambda: path(False), lambda: path(True))
    else:
        path(False)
    if joint:
        use(*joint)


def immoderate(count: int, score: Callable[[Expr], Expr]) -> Expr:
    """Tell whether any of `count` scores is too large for the plain path."""
    largest = cu.Variable(0.0, name="largest")
    with cu.unrolled(count) as i:
        largest.value = cu.maximum(largest.value, cu.call("float32", "fabsf", score(i)))
    return largest.value > MODERATE


def drop(cores: Cores, values: Array, kept: Array | None) -> None:
    """Zero what dropout drops. Behind a branch, weights would stay in registers twice over."""
    if kept is not None:
        with elements(cores) as (r, c):
            word, place = bit_of(cores, r, c)
            bit = kept[word] & (cu.const(1, "uint32") << place)
            values[r, c] = cu.select(bit != cu.const(0, "uint32"), values[r, c], 0)
