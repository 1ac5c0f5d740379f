"""What CUDA threads do together: barriers, shuffles, votes and sums across a warp."""

from collections.abc import Callable

from tvm.tirx.script import builder as T

from longattn.compiler.ir import Expr, const, dtype_of, let, maximum

WARP = 32
_ALL_LANES = const(0xFFFFFFFF, "uint32")


def barrier() -> None:
    """Wait for every thread of the block, all of which must reach this very call."""
    T.evaluate(T.tvm_storage_sync("shared"))


def warp_barrier() -> None:
    """Order the memory accesses of one warp. All 32 lanes take part in every warp operation."""
    T.evaluate(T.call_extern("void", "__syncwarp"))


def shuffle(value: Expr, lane: Expr) -> Expr:
    """Return `value` as another lane has it."""
    return let(T.call_extern(dtype_of(value), "__shfl_sync", _ALL_LANES, value, lane))


def shuffle_xor(value: Expr, bits: Expr) -> Expr:
    return let(T.call_extern(dtype_of(value), "__shfl_xor_sync", _ALL_LANES, value, bits))


def ballot(condition: Expr) -> Expr:
    """Return a uint32 whose bit `l` is lane `l`'s condition."""
    return let(T.call_extern("uint32", "__ballot_sync", _ALL_LANES, condition))


def warp_any(condition: Expr) -> Expr:
    return let(T.call_extern("int32", "__any_sync", _ALL_LANES, condition)) != 0


def warp_integer(operation: str, value: Expr) -> Expr:
    """The "min" or "max" of a whole warp's int32 values, in one instruction."""
    return let(T.call_extern("int32", f"__reduce_{operation}_sync", _ALL_LANES, value))


def warp_reduce(value: Expr, combine: Callable[[Expr, Expr], Expr], width: int = WARP) -> Expr:
    """Combine each group of `width` neighbouring lanes. All of them get the same bits."""
    value = let(value)
    for step in range(width.bit_length() - 1):
        value = let(combine(value, shuffle_xor(value, 1 << step)))
    return value


def warp_sum(value: Expr, width: int = WARP) -> Expr:
    return warp_reduce(value, lambda a, b: a + b, width)


def warp_max(value: Expr, width: int = WARP) -> Expr:
    return warp_reduce(value, maximum, width)
