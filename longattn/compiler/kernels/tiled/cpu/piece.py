"""The arithmetic of tiled attention on one tile of queries and one chunk of keys.

A tile holds one query per vector lane, so softmax needs no sum across lanes. Keys and values
enter as broadcast scalars, and one register-tile product serves every matrix product.
"""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn.compiler.cpu.program import Array, Expr, index, let, loop, steps, when
from longattn.compiler.kernels.tiled.cpu.tiling import Chunk


class Piece:
    """Where one tile meets one chunk: the chunk's keys `[first, last)`.

    Score arrays have a row per key of the chunk, and a column per query of the tile.
    """

    def __init__(
        self,
        chunk: Chunk,
        tile: Expr,
        slot: Expr,
        keys: tuple[Expr, Expr],
        idle: Callable[[], None],
    ) -> None:
        """`slot` numbers the tile's scratch. `idle` runs before each register tile."""
        self.chunk, self.tile, self.slot, self.idle = chunk, tile, slot, idle
        self.first, self.last = keys
        self.block, self.v = chunk.block, chunk.block.v
        self.columns = range(0, self.block.width, self.v.lanes)

    def score(self, scores: Array, queries: Array) -> None:
        """Compute capped scores, with -inf for the keys that a query does not see."""
        problem = self.block.problem
        self.multiply(scores, self.chunk.keys, queries, problem.size)
        with when(problem.capped):
            self.update(scores, lambda score, t, column: problem.cap(score))
        self._mask_edges(scores)
        with when(problem.packed):
            self._mask_other_documents(scores)

    def multiply(self, scores: Array, rows: Array, panel: Array, size: Expr) -> None:
        """Take the dot products of the chunk's `rows` with the tile's transposed `panel`."""
        v, height = self.v, self.block.shape.rows
        with loop(steps(self.last - self.first, height)) as group:
            t = let(self.first + group * height)
            source, target = rows.shifted(t), scores.shifted(t)
            self.idle()
            sums = v.product(
                v.zeros(height, len(self.columns)),
                size,
                lambda r, d: source[r, d],
                lambda d, c: v.load(panel, (d, self.columns[c])),
            )
            v.store_tile(target, sums)

    def accumulate(
        self, panel: Array, weights: Array, rows: Array, size: Expr, decay: list[Expr] | None = None
    ) -> None:
        """Add the weighted sum of the chunk's `rows` to the tile's transposed `panel`."""
        v, height, weights = self.v, self.block.shape.rows, weights.shifted(self.first)
        with loop(steps(size, height)) as group:
            source, target = rows.shifted(self.first, group * height), panel.shifted(group * height)
            self.idle()
            # The chunk is summed on its own. Added one by one to a total that a dominant key
            # has made large, small terms would be rounded away, and the error grow with length.
            sums = v.product(
                v.zeros(height, len(self.columns)),
                self.last - self.first,
                lambda r, t: source[t, r],
                lambda t, c: v.load(weights, (t, self.columns[c])),
            )
            for r, row in enumerate(sums):
                for i, c in enumerate(self.columns):
                    old = v.load(target, (r, c))
                    row[i] = old + row[i] if decay is None else v.fma(old, decay[i], row[i])
            v.store_tile(target, sums)

    def update(
        self,
        scores: Array,
        change: Callable[[Expr, Expr, int], Expr],
        keys: tuple[Expr, Expr] | None = None,
    ) -> None:
        """Replace each vector of scores by `change(vector, key's row, first column)`."""
        with loop(*(keys or (self.first, self.last))) as t:
            for column in self.columns:
                old = let(self.v.load(scores, (t, column)))
                self.v.store(scores, (t, column), change(old, t, column))

    def dropout_factors(self) -> Callable[[Expr, int], Expr]:
        """Return a function from a key's row and a first column to what dropout multiplies by."""
        v, block = self.v, self.block
        hashes = {}
        for column in self.columns:
            first = v.splat(block.query(self.tile * block.width + column), "int32")
            queries = first + v.ramp() * v.splat(block.dilation, "int32")
            hashes[column] = let(block.dropout.rows(queries))
        return lambda t, column: block.dropout.factor(
            hashes[column], v.splat(self.chunk.hashes[t], "int32")
        )

    def _mask_edges(self, scores: Array) -> None:
        v, block, problem = self.v, self.block, self.block.problem
        centre = let(block.centre + self.tile * block.width)

        def lane_at(t: Expr, reach: Expr) -> Expr:
            return v.splat(index(self.chunk.numbers[t]) - centre + reach, "int32")

        inside = let(centre + block.width - 1 - problem.left)
        with when(index(self.chunk.numbers[self.first]) < inside):
            self.update(
                scores,
                lambda score, t, column: self._keep(
                    v.ramp(column) <= lane_at(t, problem.left), score
                ),
                (self.first, T.min(self.chunk.rank(inside), self.last)),
            )
        outside = let(centre + problem.right + 1)
        with when(index(self.chunk.numbers[self.last - 1]) >= outside):
            self.update(
                scores,
                lambda score, t, column: self._keep(
                    v.ramp(column) >= lane_at(t, -problem.right), score
                ),
                (T.max(self.chunk.rank(outside), self.first), self.last),
            )

    def _mask_other_documents(self, scores: Array) -> None:
        v, labels = self.v, self.block.labels(self.tile)
        self.update(
            scores,
            lambda score, t, column: self._keep(
                tirx.EQ(v.load(labels, column), v.splat(self.chunk.labels[t], "int32")), score
            ),
        )

    def _keep(self, visible: Expr, score: Expr) -> Expr:
        return T.Select(visible, score, self.v.splat(-math.inf))
