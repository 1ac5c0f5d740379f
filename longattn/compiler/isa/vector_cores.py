"""The matrix products of tiled attention on the CPU, and how their operands lie in scratch.

A tile holds one query per vector lane, so softmax needs no sum across lanes. Its operands are
panels, with a row per column of the head. Keys and values stay rows, and enter as broadcast
scalars. An instruction set with products of its own overrides these methods, and adds a row to
`_CORES`.
"""

from collections.abc import Callable, Sequence

from longattn._spec.limits import MAX_HEAD_SIZE
from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.program import Array, Workspace
from longattn.compiler.ir import Expr, let, loop, steps
from longattn.compiler.isa.vectors import Vectors

#: The length of a head's row in scratch. An odd number of cache lines spreads rows over the
#: cache's sets, and the spare columns let register tiles run past the end.
PITCH = MAX_HEAD_SIZE + 16


class VectorCores:
    """float32 multiply-adds on a register tile of `height` rows by `vectors`."""

    def __init__(self, v: Vectors, height: int, vectors: int) -> None:
        self.v, self.height, self.vectors, self.width = v, height, vectors, vectors * v.lanes
        self.columns = range(0, self.width, v.lanes)
        #: Runs before each register tile, where a prefetch costs least.
        self.idle: Callable[[], None] = lambda: None

    def rows(self, space: Workspace, *count: int) -> Array:
        return space.array((*count, PITCH))

    def panels(self, space: Workspace, count: int) -> Array:
        return space.array((count, PITCH, self.width))

    def load_rows(
        self, rows: Array, source: Array, count: Expr, position: Callable[[Expr], Expr], end: Expr
    ) -> None:
        """Copy `source[position(n)]` for `n < count`, and zero the rows from there up to `end`."""
        v, size = self.v, source.shape[1]
        with loop(count) as n:
            v.read_row(rows.at(n), source.at(position(n)))
            for column in range(0, self.height - 1, v.lanes) if v.lanes % self.height else ():
                v.store(rows, (n, steps(size, v.lanes) * v.lanes + column), v.splat(0))
        # Register tiles run past the last row and column. Stale bits could be slow subnormals.
        with loop(count, end) as n:
            v.fill_row(rows.at(n), size)

    def to_panel(self, panel: Array, rows: Array, size: Expr, factor: Expr = None) -> None:
        self.v.transpose_matrix(panel, rows, self.width, size, factor)

    def to_rows(self, rows: Array, panel: Array, size: Expr, factor: Expr = None) -> None:
        self.v.transpose_matrix(rows, panel, size, self.width, factor)

    def clear(self, panel: Array, size: Expr) -> None:
        self.v.fill_row(panel, (size + self.height) * self.width)

    def multiply(self, scores: Array, rows: Array, panel: Array, count: Expr, size: Expr) -> None:
        """`scores[:count] = rows[:count, :size] @ panel[:size]`."""
        v = self.v
        with loop(steps(count, self.height)) as group:
            source, target = (x.moved(group * self.height) for x in (rows, scores))
            self.idle()
            sums = v.product(
                v.zeros(self.height, self.vectors),
                size,
                lambda r, d: source[r, d],
                lambda d, c: v.load(panel, (d, self.columns[c])),
            )
            v.store_tile(target, sums)

    def accumulate(
        self,
        panel: Array,
        weights: Array,
        rows: Array,
        count: Expr,
        size: Expr,
        decay: Sequence[Expr] = (),
    ) -> None:
        """`panel[:size] = panel[:size] * decay + rows[:count, :size].T @ weights[:count]`."""
        v = self.v
        with loop(steps(size, self.height)) as group:
            source, target = rows.moved(0, group * self.height), panel.moved(group * self.height)
            self.idle()
            # The rows are summed on their own. Added one by one to a total that a dominant key
            # has made large, small terms would be rounded away, and the error grow with length.
            sums = v.product(
                v.zeros(self.height, self.vectors),
                count,
                lambda r, t: source[t, r],
                lambda t, c: v.load(weights, (t, self.columns[c])),
            )
            for r, row in enumerate(sums):
                for i, c in enumerate(self.columns):
                    old = v.load(target, (r, c))
                    row[i] = v.fma(old, decay[i], row[i]) if decay else old + row[i]
            v.store_tile(target, sums)

    def spread(
        self, sums: Array, weights: Array, rows: Array, count: Expr, size: Expr, live: Expr
    ) -> None:
        """`sums[:count, :size] += weights[:count, :live] @ rows[:live, :size]`."""
        v = self.v
        v.store_tile(weights.moved(count), v.zeros(self.height, self.vectors))  # Tiles run past.

        def strip(column: Expr, vectors: int) -> None:
            source = rows.moved(0, column)
            with loop(steps(count, self.height)) as group:
                t = let(group * self.height)
                factors, target = weights.moved(t), sums.moved(t, column)
                start = [
                    [v.load(target, (r, c * v.lanes)) for c in range(vectors)]
                    for r in range(self.height)
                ]
                tile = v.product(
                    start,
                    live,
                    lambda r, m: factors[r, m],
                    lambda m, c: v.load(source, (m, c * v.lanes)),
                )
                v.store_tile(target, tile)

        v.in_groups(let(steps(size, v.lanes)), self.vectors, strip)


#: By (target, dtype), where that has something better than `VectorCores`.
_CORES: dict[tuple[str, str], type[VectorCores]] = {}


def cores_for(target: CpuTarget, dtype: str, height: int, vectors: int) -> VectorCores:
    return _CORES.get((target.name, dtype), VectorCores)(Vectors(target), height, vectors)
