"""A block's tile of a matrix product through shared memory, exact in every dtype."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr

#: How many terms of each sum are staged at a time.
DEPTH = 32
#: Each thread keeps this many rows by this many columns.
_CELLS = 4


def threads_for(rows: int, columns: int) -> int:
    """Return the size of the block that computes a tile."""
    threads = rows * columns // _CELLS**2
    if rows % _CELLS or columns % _CELLS or threads % cu.WARP:
        raise ValueError(f"A tile must be a whole number of warps' work, got {rows}x{columns}.")
    return threads


def unravel(flat: Expr, *sizes: Expr) -> list[Expr]:
    """Split a flat index into one more int64 index than there are `sizes`, the fastest last."""
    return cu.unravel(cu.cast(flat, "int64"), *sizes)


class ProductTile:
    """Sums `left[row, term] * right[column, term]`. All threads must make the same calls."""

    def __init__(self, thread: Expr, rows: int, columns: int, dtype: str) -> None:
        self._thread, self._shape, self._dtype = thread, (rows, columns), cu.compute_type(dtype)
        # An odd pitch spreads both the rows and the columns of a stage over the banks.
        self._left = cu.shared((rows, DEPTH + 1), self._dtype, "left")
        self._right = cu.shared((columns, DEPTH + 1), self._dtype, "right")
        self._sums = cu.registers((_CELLS, _CELLS), self._dtype, fill=0, name="sums")

    def left(self, adjacent: Expr = True) -> Any:
        """`with left() as (row, term, variable)` stages the next terms, by default zeros.

        `adjacent` says whether terms are neighbours in memory, so that loads coalesce.
        """
        return self._stage(self._left, adjacent)

    def right(self, adjacent: Expr = True) -> Any:
        """The same for the columns."""
        return self._stage(self._right, adjacent)

    def accumulate(self, keep: Callable[[Expr, Expr], Expr] | None = None) -> None:
        """Add the staged terms, or only those for which `keep(row, term)` holds."""
        cu.barrier()
        with cu.loop(0, DEPTH, unroll=4) as term, cu.unrolled(_CELLS) as r:
            row = cu.let(self._row(r))
            kept = cu.when(keep(row, term)) if keep else contextlib.nullcontext()
            with kept, cu.unrolled(_CELLS) as c:
                self._sums[r, c] += self._left[row, term] * self._right[self._column(c), term]
        cu.barrier()

    @contextlib.contextmanager
    def drain(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over this thread's (row, column, sum), and start again from zero."""
        with cu.each(_CELLS, _CELLS) as (r, c):
            yield cu.let(self._row(r)), cu.let(self._column(c)), self._sums[r, c]
            self._sums[r, c] = 0

    def _row(self, cell: Expr) -> Expr:
        rows, columns = self._shape
        return cu.div(self._thread, columns // _CELLS) + cell * (rows // _CELLS)

    def _column(self, cell: Expr) -> Expr:
        across = self._shape[1] // _CELLS
        return cu.mod(self._thread, across) + cell * across

    @contextlib.contextmanager
    def _stage(self, stage: cu.Array, adjacent: Expr) -> Iterator[tuple[Expr, Expr, cu.Variable]]:
        lines = stage.shape[0]
        with cu.loop(self._thread, lines * DEPTH, threads_for(*self._shape), unroll=2) as n:
            orders = (cu.div(n, DEPTH), cu.mod(n, DEPTH)), (cu.mod(n, lines), cu.div(n, lines))
            if isinstance(adjacent, bool):
                line, term = map(cu.let, orders[not adjacent])
            else:
                line, term = (cu.let(cu.select(adjacent, *x)) for x in zip(*orders, strict=True))
            yield line, term, (staged := cu.Variable(0, self._dtype))
            stage[line, term] = staged.value
