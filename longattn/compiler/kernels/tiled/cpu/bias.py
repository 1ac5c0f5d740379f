"""Adds a bias to a piece's scores, and the scores' gradients to the bias's.

A table runs along the keys, and a vector of scores along the rows. So a square of one vector per
row is transposed, or where its keys are no neighbours in the table, moved an element at a time.
"""

from collections.abc import Callable

from longattn._spec.signatures.attention import BIAS_MARGIN, BY_KEY, SLOPE
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, index
from longattn.compiler.ir import Expr, Variable, let, loop, minimum, when
from longattn.compiler.kernels.tiled.cpu.stretch import Stretch
from longattn.compiler.scoring import Bias, slope_factor, with_table


class TileBias:
    """The bias of the open tiles. `positions` are those of a piece's `count` keys."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch, self._a, self._v = stretch, stretch.tiling.scoring.a, stretch.tiling.cores.v
        shape, space = (stretch.most_tiles, stretch.width), stretch.space
        self._starts, self._grad_starts = (space.array(shape, "int64") for _ in range(2))
        self._shifts, self._positions = (space.array(shape, "int32") for _ in range(2))
        self._slopes = space.array(shape)
        self._sloped, self._size = ir.equal(self._a.bias_kind, SLOPE), self._a.bias.shape[3]

    def open_tile(self, tile: Expr, bay: Expr, grad_row: Callable[..., Array] | None) -> None:
        with when(self._stretch.tiling.scoring.biased), loop(self._stretch.width) as lane:
            where = self._stretch.row(tile, lane)
            bias = Bias(self._stretch.tiling.scoring, where)

            def locate(table: Array) -> None:
                self._starts[bay, lane] = table.position(where)

            with_table(self._a, locate)
            self._slopes[bay, lane] = self._a.bias[where]
            self._shifts[bay, lane], self._positions[bay, lane] = bias.shift, bias.position
            if grad_row:
                self._grad_starts[bay, lane] = grad_row(where).offset

    def add(self, scores: Array, bay: Expr, positions: Array, count: Expr) -> None:
        with_table(self._a, lambda table: self._add(table, scores, bay, positions, count))

    def _add(self, bias: Array, scores: Array, bay: Expr, positions: Array, count: Expr) -> None:
        v = self._v

        def sloped(column: Expr) -> None:
            slopes, own = (let(v.load(x, (bay, column))) for x in (self._slopes, self._positions))
            with loop(count) as t:
                factor = slope_factor(v.splat(positions[t], "int32"), own)
                v.store(scores, (t, column), v.fma(slopes, factor, v.load(scores, (t, column))))

        def square(t: Expr, column: Expr, at: Callable[[Expr], Expr]) -> None:
            rows = [self._row(bias, self._starts[bay, column + n], 1) for n in range(v.lanes)]
            vectors = [v.load(row, at(column + n)) for n, row in enumerate(rows)]
            for n, vector in enumerate(v.transpose(vectors)):
                v.store(scores, (t + n, column), v.load(scores, (t + n, column)) + vector)

        def element(t: Expr, lane: Expr, at: Expr) -> None:
            scores[t, lane] += v.get(self._row(bias, self._starts[bay, lane], bias.strides[3]), at)

        ways = sloped, square, element
        self._cover(bay, positions, count, self._stretch.width, ir.equal(bias.strides[3], 1), *ways)

    def add_gradient(
        self, grads: Array, bay: Expr, positions: Array, count: Expr, live: Expr
    ) -> None:
        """Spare lanes must have gradients of zero."""
        v, total = self._v, self._a.grad_bias

        def row(lane: Expr) -> Array:
            return self._row(total, self._grad_starts[bay, lane], 1)

        def sloped(column: Expr) -> None:
            own, sums = let(v.load(self._positions, (bay, column))), Variable(v.splat(0))
            with loop(count) as t:
                factor = slope_factor(v.splat(positions[t], "int32"), own)
                sums.value = v.fma(v.load(grads, (t, column)), factor, sums.value)
            v.store(parts := self._stretch.space.array((v.lanes,)), 0, sums.value)
            with loop(v.lanes) as n:  # Every entry of the table is the slope.
                row(column + n)[ir.mod(column + n, 2 * BIAS_MARGIN)] += parts[n]

        def square(t: Expr, column: Expr, at: Callable[[Expr], Expr]) -> None:
            vectors = [v.load(grads, (t + n, column)) for n in range(v.lanes)]
            for n, vector in enumerate(v.transpose(vectors)):
                target, start = row(column + n), at(column + n)
                v.store(target, start, v.load(target, start) + vector)

        def element(t: Expr, lane: Expr, at: Expr) -> None:
            row(lane)[at] += grads[t, lane]

        with loop(count, count + v.lanes) as t:  # Squares run past the last key.
            v.fill_row(grads.at(t), self._stretch.width)
        self._cover(bay, positions, count, live, ir.const(True), sloped, square, element)

    def _cover(
        self,
        bay: Expr,
        positions: Array,
        count: Expr,
        live: Expr,
        dense: Expr,
        sloped: Callable[..., None],
        square: Callable[..., None],
        element: Callable[..., None],
    ) -> None:
        """Call one of three ways for every score of the first `live` lanes.

        `dense` says whether the table's last stride is 1.
        """
        lanes, by_key = self._v.lanes, ir.equal(self._a.bias_kind, BY_KEY)

        def tabled(column: Expr) -> None:
            with self._v.each(count) as t:
                key, last = let(index(positions[t])), let(minimum(t + lanes, count) - 1)
                fits = ir.any_of(ir.negate(by_key), key + lanes <= self._size)
                neighbours = ir.equal(positions[last] - key, last - t)

                def start(lane: Expr) -> Expr:  # The margins make this right past the ends.
                    return ir.clamp(key + self._shifts[bay, lane], 0, self._size - lanes)

                def one_by_one() -> None:
                    with loop(column, column + lanes) as lane, loop(t, last + 1) as u:
                        at = index(positions[u]) + self._shifts[bay, lane]
                        element(u, lane, ir.clamp(at, 0, self._size - 1))

                whole = ir.all_of(neighbours, fits, dense)
                ir.branch(whole, lambda: square(t, column, start), one_by_one)

        with self._v.each(live) as column:
            ir.branch(self._sloped, lambda: sloped(column), lambda: tabled(column))

    def _row(self, table: Array, start: Expr, stride: Expr) -> Array:
        return table.view(start, (self._size,), (stride,))
