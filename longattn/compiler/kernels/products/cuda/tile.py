"""A block's tile of a matrix product through shared memory, exact in every dtype."""

import contextlib
from collections.abc import Callable, Iterator

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr

#: How many terms of each sum are staged at a time.
DEPTH = 32
#: Each thread keeps this many rows by this many columns.
_CELLS = 4

#: Given a row or column of the tile and a term, says whether to read it, and how.
Source = Callable[[Expr, Expr], tuple[Expr, Callable[[], Expr]]]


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

    def stage_left(self, source: Source, terms_adjacent: Expr = True) -> None:
        """Load the next terms of the rows. Those that are not read count as zero.

        `terms_adjacent` says which way the source lies in memory, so that loads coalesce.
        """
        self._stage(self._left, self._shape[0], source, terms_adjacent)

    def stage_right(self, source: Source, terms_adjacent: Expr = True) -> None:
        """Load the next terms of the columns."""
        self._stage(self._right, self._shape[1], source, terms_adjacent)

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
        with cu.unrolled(_CELLS) as r, cu.unrolled(_CELLS) as c:
            yield cu.let(self._row(r)), cu.let(self._column(c)), self._sums[r, c]
            self._sums[r, c] = 0

    def _row(self, cell: Expr) -> Expr:
        rows, columns = self._shape
        return cu.div(self._thread, columns // _CELLS) + cell * (rows // _CELLS)

    def _column(self, cell: Expr) -> Expr:
        across = self._shape[1] // _CELLS
        return cu.mod(self._thread, across) + cell * across

    def _stage(self, stage: cu.Array, lines: int, source: Source, terms_adjacent: Expr) -> None:
        with cu.loop(self._thread, lines * DEPTH, threads_for(*self._shape), unroll=2) as n:
            orders = (cu.div(n, DEPTH), cu.mod(n, DEPTH)), (cu.mod(n, lines), cu.div(n, lines))
            if isinstance(terms_adjacent, bool):
                line, term = map(cu.let, orders[not terms_adjacent])
            else:
                line, term = (
                    cu.let(cu.select(terms_adjacent, *x)) for x in zip(*orders, strict=True)
                )
            wanted, read = source(line, term)
            value = cu.Variable(0, self._dtype)
            with cu.when(wanted):
                value.value = read()
            stage[line, term] = value.value
