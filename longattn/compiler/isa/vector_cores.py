"""The matrix products of tiled attention on the CPU, and how their operands lie in scratch.

A tile holds one query per vector lane, so softmax needs no sum across lanes. Its operands are
panels, with a row per column of the head. Keys and values stay rows, and enter as broadcast
scalars. An instruction set with products of its own overrides these methods, and adds a row to
`cpu_cores`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longattn._spec.limits import MAX_HEAD_SIZE
from longattn.compiler.cpu.program import Array, Workspace, index
from longattn.compiler.ir import Expr, div, let, loop, maximum, minimum, mod, select, steps
from longattn.compiler.isa.vectors import Vectors

#: What a row in scratch has beyond a head. An odd number of cache lines spreads rows over the
#: cache's sets, and the spare columns let register tiles run past the end.
_SPARE = 16
PITCH = MAX_HEAD_SIZE + _SPARE

Tile = list[list[Expr]]  # Rows of vectors.
Terms = tuple[Expr, Expr]  # Where a sum begins, at a multiple of `depth`, and where it ends.


class Operand(NamedTuple):
    array: Array
    transposed: bool = False


@dataclass(frozen=True)
class Span:
    """A tile's `count` keys. At a band's edges, half of the tile has nothing to compute."""

    count: Expr
    late_begin: Expr  # The late vectors see no key before this one.
    early_end: Expr  # The early ones see none from here on. It lies between the other two.


class VectorCores:
    """float32 multiply-adds on a register tile of `height` rows by `vectors`."""

    depth = 1  # How many neighbours along the summed axis one instruction takes.
    _widening = 1  # If 2, `spread`'s register tile is twice as wide as usual, and half as high.

    def __init__(self, v: Vectors, height: int, vectors: int, widest: int) -> None:
        self._pitch = widest + _SPARE
        self.v, self.height, self.vectors, self.width = v, height, vectors, vectors * v.lanes
        self.columns = range(0, self.width, v.lanes)
        self.early = -(-vectors // 2)  # So many vectors are the early ones.
        #: Runs before each register tile, where a prefetch costs least.
        self.idle: Callable[[], None] = lambda: None

    def declare(self) -> None:
        """Add to a function, once, what the products need."""

    def rows(self, space: Workspace, *count: int) -> Array:
        return space.array((*count, self._pitch))

    def panels(self, space: Workspace, count: int) -> Array:
        return space.array((count, self._pitch, self.width))

    def load_row(self, row: Array, source: Array) -> None:
        v, end = self.v, steps(source.shape[0], self.v.lanes) * self.v.lanes
        v.read_row(row, source)
        for column in range(0, self.height - 1, v.lanes) if v.lanes % self.height else ():
            v.store(row, end + column, v.splat(0))

    def clear_rows(self, rows: Array, begin: Expr, end: Expr, size: Expr) -> None:
        """Register tiles run past the last row and column. Stale bits could be slow subnormals."""
        with loop(begin, end) as n:
            self.v.fill_row(rows.at(n), size)

    def to_panel(self, panel: Array, rows: Array, size: Expr, factor: Expr = None) -> None:
        self.v.transpose_matrix(panel, rows, self.width, size, factor)

    def to_rows(self, rows: Array, panel: Array, size: Expr, factor: Expr = None) -> None:
        self.v.transpose_matrix(rows, panel, size, self.width, factor)

    def clear(self, panel: Array, size: Expr) -> None:
        self.v.fill_row(panel, (size + self.height) * self.width)

    def split_scale(self, scale: Expr) -> tuple[Expr, Expr]:
        """Return what to multiply the queries by, and what their products. None is 1."""
        return scale, None

    def twin(self, space: Workspace, rows: Array) -> Array:
        """Return room for a second form of some rows, which is their own if none differs."""
        return rows

    def to_factors(self, target: Array, rows: Array, count: Expr, size: Expr) -> None:
        """Ready rows for products that sum along each. `target` may be `rows`."""

    def to_terms(self, target: Array, rows: Array, count: Expr, size: Expr) -> None:
        """Ready rows for products that sum over them. Zeros must fill the last `depth`."""

    def multiply(
        self, scores: Array, rows: Array, panel: Array, span: Span, size: Expr, factor: Expr = None
    ) -> None:
        """`scores[:count] = rows[:count, :size] @ panel[:size] * factor`, of factors and terms."""
        v = self.v
        for begin, end, part in self._parts(span, self.height):
            with loop(begin, end) as group:
                source, target = (x.moved(group * self.height) for x in (rows, scores))
                self.idle()
                zeros = v.zeros(self.height, self.vectors)
                sums = self._in_part(part, (0, size), Operand(source), panel, zeros)
                if factor is not None:
                    sums = [[x * v.splat(factor) for x in row] for row in sums]
                v.store_tile(target, sums)

    def accumulate(
        self,
        panel: Array,
        weights: Array,
        rows: Array,
        span: Span,
        size: Expr,
        decay: Sequence[Expr] = (),
    ) -> None:
        """`panel[:size] = panel[:size] * decay + rows[:count, :size].T @ weights[:count]`.

        Both operands are terms.
        """
        v, parts = self.v, self._parts(span, self.depth)

        def tile(first: Expr, height: int) -> None:
            source, target = rows.moved(0, first), panel.moved(first)
            self.idle()
            # The rows are summed on their own. Added one by one to a total that a dominant key
            # has made large, small terms would be rounded away, and the error grow with length.
            sums, left = v.zeros(height, self.vectors), Operand(source, transposed=True)
            for begin, end, part in parts:
                sums = self._in_part(
                    part, (begin * self.depth, end * self.depth), left, weights, sums
                )
            sums = self._as_rows(sums)
            for r, row in enumerate(sums):
                for i, c in enumerate(self.columns):
                    old = v.load(target, (r, c))
                    row[i] = v.fma(old, decay[i], row[i]) if decay else old + row[i]
            v.store_tile(target, sums)

        self._cover(size, tile)

    def spread(
        self, sums: Array, weights: Array, rows: Array, span: Span, size: Expr, live: Expr
    ) -> None:
        """`sums[:count, :size] += weights[:count, :live] @ rows[:live, :size]`.

        The weights are factors, and the rows terms.
        """
        v, middle = self.v, self.early * self.v.lanes
        self.clear_after(weights, span.count, self.height)  # Tiles run past.

        def strip(column: Expr, vectors: int) -> None:
            source = rows.moved(0, column)
            height = self.height if vectors <= self.vectors else self.height // 2
            with loop(steps(span.count, height)) as group:
                t = let(group * height)
                factors, target = weights.moved(t), sums.moved(t, column)
                start = v.load_tile(target, height, vectors)
                begin = select(t >= span.early_end, index(middle), 0)
                end = select(t + height <= span.late_begin, minimum(live, middle), live)
                v.store_tile(target, self._product((begin, end), Operand(factors), source, start))

        v.in_groups(let(steps(size, v.lanes)), self._widening * self.vectors, strip)

    def clear_after(self, weights: Array, count: Expr, rows: int) -> None:
        self.v.store_tile(weights.moved(count), self.v.zeros(rows, self.vectors))

    def _cover(self, size: Expr, tile: Callable[[Expr, int], None]) -> None:
        """Call `tile(first, height)` for a head's columns. Tiles of 6 leave the last to 4s."""
        low = let(mod(steps(size, 2) * 2, 3)) if self.height == 6 else 0
        with loop(high := let(steps(maximum(size - low * 4, 0), self.height))) as group:
            tile(let(group * self.height), self.height)
        if self.height == 6:
            with loop(low) as group:
                tile(let(high * self.height + group * 4), 4)

    def _parts(self, span: Span, unit: int) -> list[tuple[Expr, Expr, slice]]:
        """Cut the keys, counted in units, into runs. Give each the vectors that may see it."""
        ends = div(span.late_begin, unit), steps(span.early_end, unit), steps(span.count, unit)
        late_begin, early_end, count = map(let, ends)
        early, late = slice(0, self.early), slice(self.early, self.vectors)
        if self.vectors == 1:
            return [(0, count, early)]
        both = slice(0, self.vectors)
        return [(0, late_begin, early), (late_begin, early_end, both), (early_end, count, late)]

    def _as_rows(self, sums: Tile) -> Tile:
        """Undo any order in which `_product` keeps the sums of a transposed operand."""
        return sums

    def _in_part(self, part: slice, terms: Terms, left: Operand, right: Array, start: Tile) -> Tile:
        """`_product` for some vectors of a tile. The others stay as they are."""
        right = right.moved(0, part.start * self.v.lanes)
        sums = self._product(terms, left, right, [row[part] for row in start])
        return [[*a[: part.start], *b, *a[part.stop :]] for a, b in zip(start, sums, strict=True)]

    def _product(self, terms: Terms, left: Operand, right: Array, start: Tile) -> Tile:
        """Return `start + left[:, begin:end] @ right[begin:end]`."""
        begin, end = map(let, terms)
        return self.v.product(
            start,
            end - begin,
            lambda r, t: left.array[(begin + t, r) if left.transposed else (r, begin + t)],
            lambda t, c: self.v.load(right, (begin + t, c * self.v.lanes)),
        )
