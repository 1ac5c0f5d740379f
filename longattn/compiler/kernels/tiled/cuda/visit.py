"""One tile of columns, and what is known of a thread's pairs of a query and a key in it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from longattn._spec.signatures.attention import SLOPE
from longattn.compiler import ir
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa.warp_cores import Place
from longattn.compiler.kernels.tiled.cuda.own_rows import OwnRows
from longattn.compiler.scoring import Bias, in_cells, mark_of, slope_factor

POSITION, LABEL, HASH = range(COLUMN_FIELDS := 3)  # A position of -1 leaves a column out.
Products = Callable[[], list[Array]]  # Multiplies a tile by each of the block's own tensors.


@dataclass(frozen=True)
class Visit:
    """A tile that is ready in shared memory. Rare options are read from global memory."""

    rows: OwnRows
    tiles: list[Array]
    columns: Array
    extras: Array
    on_edge: Expr  # Whether any of this warp's elements is hidden.
    immoderate: Expr  # Whether a column has a score that is too large for the plain path.

    def place(self, column: Expr) -> Place:
        return Place(self.columns[POSITION, column])

    def extra(self, field: int, c: Expr) -> Expr:
        return self.extras[field, self.rows.cores.column(c)]

    def hide(self, arrays: Sequence[Array], value: float) -> None:
        """Overwrite the elements that the pattern hides."""
        cores, s = self.rows.cores, self.rows.side.scoring

        def keep(cell: tuple[Expr, Expr], seen: Expr) -> None:
            seen = cu.let(seen)
            for array in arrays:
                array[cell] = cu.select(seen, array[cell], value)

        with cu.when(self.on_edge):
            with cu.each(cores.thread_columns, cores.thread_rows) as (c, r):
                keep((r, c), self.rows.bounds(r).span(self.columns[POSITION, cores.column(c)]))
            with cu.when(s.segmented), cu.each(cores.thread_columns, cores.thread_rows) as (c, r):
                label = self.columns[LABEL, cores.column(c)]
                keep((r, c), ir.equal(self.rows.bounds(r).label, label))
            boxed = s.boxed if self.rows.side.are_keys else s.celled
            with cu.when(boxed), self.queries() as (query, keys):
                low, high, *ends = s.box(query, self.rows.lap).load_vector(0, 4)
                with keys() as (cell, key):
                    own = ir.read(s.celled, lambda: s.cells(query[1])[key], ends[0])
                    inside = cu.let(low <= key) & cu.let(key <= high)
                    keep(cell, inside & cu.let(in_cells(own, ends[0], ends[1], s.a.guards)))
            with cu.when(s.marked), self.queries() as (query, keys):
                row = s.marks(query)
                with keys() as (cell, key):
                    word, bit = mark_of(key)
                    keep(cell, (row[word] & bit) != 0)

    def add_bias(self, scores: Array) -> None:
        s = self.rows.side.scoring
        simple = cu.all_of(ir.equal(s.a.bias_kind, SLOPE), cu.negate(ir.given(s.a.positions)))
        with cu.when(s.biased):
            cu.branch(simple, lambda: self._add_slopes(scores), lambda: self._add_table(scores))

    def _add_slopes(self, scores: Array) -> None:
        """ALiBi's distance is the same both ways, so either side may be the rows."""
        cores, side = self.rows.cores, self.rows.side
        a = side.scoring.a
        with cu.unrolled(cores.thread_rows) as r:
            batch, head, token = side.where(self.rows.place(cores.row(r)))
            slope = cu.let(a.bias[batch, head, 0, 0], "slope")
            own = cu.let(token - a.q_offset if side.are_keys else token + a.q_offset)
            with cu.unrolled(cores.thread_columns) as c:
                scores[r, c] += slope * slope_factor(self.place(cores.column(c)).position, own)

    def _add_table(self, scores: Array) -> None:
        with self.queries() as (query, keys):

            def add(bias: Callable[[Expr], Expr]) -> None:
                with keys() as (cell, key):
                    scores[cell] += bias(key)

            Bias(self.rows.side.scoring, query).reading(add)

    def kept(self) -> Array:
        """Return a word for each of a thread's rows, with bit `c` set if dropout keeps that."""
        cores, dropout = self.rows.cores, self.rows.dropout
        bits = cu.registers((cores.thread_rows,), "uint32", 2**32 - 1, "kept")
        with cu.when(dropout.active), cu.unrolled(cores.thread_rows) as r:
            own = cu.let(self.rows.hash(r))
            with cu.unrolled(cores.thread_columns) as c:
                other = cu.cast(self.columns[HASH, cores.column(c)], "uint32")
                dropped = cu.cast(cu.negate(dropout.keeps(own, other)), "uint32")
                bits[r] ^= dropped << cu.cast(c, "uint32")
        return bits

    @contextlib.contextmanager
    def queries(self) -> Iterator[tuple[tuple[Expr, Expr, Expr], Callable[[], Any]]]:
        """Loop over a thread's queries. Each comes with a loop over its cells and their keys."""
        cores, side = self.rows.cores, self.rows.side
        axes = [
            (cores.thread_rows, lambda r: self.rows.place(cores.row(r))),
            (cores.thread_columns, lambda c: self.place(cores.column(c))),
        ]
        order = -1 if side.are_keys else 1
        (query_count, query_at), (key_count, key_at) = axes[::order]
        with cu.unrolled(query_count) as i:

            @contextlib.contextmanager
            def keys() -> Iterator[tuple[tuple[Expr, ...], Expr]]:
                with cu.unrolled(key_count) as j:
                    yield (i, j)[::order], cu.let(cu.maximum(key_at(j).position, 0))

            yield side.where(query_at(i)), keys
            cu.warp_barrier()  # Or all queries' loads would start at once, and registers spill.
