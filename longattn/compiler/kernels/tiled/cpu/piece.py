"""The scores of one tile of queries against one chunk of keys."""

import math
from collections.abc import Callable

from longattn._spec.signatures.attention import MARK_SHIFT
from longattn.compiler.cpu.program import Array, index
from longattn.compiler.ir import Expr, clamp, equal, let, loop, select, when
from longattn.compiler.isa.vector_cores import Span
from longattn.compiler.kernels.tiled.cpu.bias import TileBias
from longattn.compiler.kernels.tiled.cpu.chunk import Chunk
from longattn.compiler.kernels.tiled.cpu.stretch import CELLS, QUERY
from longattn.compiler.scoring import in_cells, mark_of


class Piece:
    """Where one tile meets `count` of a chunk's keys, from its row `first` on.

    Score arrays have a row for each of those keys, and a column per row of the tile.
    """

    def __init__(
        self, chunk: Chunk, bias: TileBias, tile: Expr, bay: Expr, first: Expr, count: Expr
    ) -> None:
        """`bay` numbers the tile's scratch."""
        self.tile, self.bay, self.first, self.count = tile, bay, first, count
        self._chunk, self._stretch = chunk, chunk.stretch
        self._scoring, self._cores = chunk.stretch.tiling.scoring, chunk.stretch.tiling.cores
        self.keys, self.values = chunk.keys.moved(first), chunk.values.moved(first)
        self.positions, self._bias = chunk.positions.moved(first), bias
        early_last, late_first = self._stretch.seen_by_halves(tile)
        early_end = clamp(chunk.rank(early_last + 1) - first, 0, count)
        self.span = Span(count, clamp(chunk.rank(late_first) - first, 0, early_end), early_end)

    def score(self, scores: Array, queries: Array, slopes: Array | None = None) -> None:
        """Compute scores from a panel of queries, with -inf for what is not seen."""
        a = self._scoring.a
        factor = self._cores.split_scale(a.scale)[1]
        self._cores.multiply(scores, self.keys, queries, self.span, a.size, factor)

        def cap(score: Expr, t: Expr, column: int) -> Expr:
            capped, slope = self._scoring.cap(score)
            if slopes is not None:
                self._cores.v.store(slopes, (t, column), slope)
            return capped

        with when(self._scoring.capped):
            self.update(scores, cap)
        with when(self._scoring.biased):
            self._bias.add(scores, self.bay, self.positions, self.count)
        self._mask_edges(scores)
        with when(self._scoring.celled):
            self._mask_cells(scores)
        with when(self._scoring.marked):
            self._mask_unmarked(scores)

    def update(
        self,
        scores: Array,
        change: Callable[[Expr, Expr, int], Expr],
        keys: tuple[Expr, Expr] | None = None,
    ) -> None:
        """Replace each vector of scores by `change(vector, key's row, first column)`."""
        v = self._cores.v
        with loop(*(keys or (self.count,))) as t:
            for column in self._cores.columns:
                v.store(scores, (t, column), change(let(v.load(scores, (t, column))), t, column))

    def hide(
        self,
        scores: Array,
        keeps: Callable[[Expr, int], Expr],
        fill: float = -math.inf,
        keys: tuple[Expr, Expr] | None = None,
    ) -> None:
        """Fill in the scores for which `keeps(key's row, first column)` does not hold."""
        zero = self._cores.v.splat(0)  # Without the sum, LLVM stores with a mask: slow on AMD.
        self.update(scores, lambda score, t, c: select(keeps(t, c), score + zero, fill), keys)

    def to_terms(self, target: Array, weights: Array) -> None:
        self._cores.clear_after(weights, self.count, self._cores.depth - 1)
        self._cores.to_terms(target, weights, self.count, self._cores.width)

    def dropout_keeps(self) -> Callable[[Expr, int], Expr]:
        """Return a function from a key's row and a first column to what dropout keeps."""
        stretch, keys = self._stretch, self._chunk.hashes.moved(self.first)
        queries = {c: stretch.known(QUERY, self.tile, c) for c in self._cores.columns}
        hashes = {c: stretch.dropout.query(each) for c, each in queries.items()}
        return lambda t, column: stretch.dropout.keeps(hashes[column], keys[t])

    def _mask_edges(self, scores: Array) -> None:
        """Test the keys on either side of those that all queries see, or with documents, all."""
        chunk, (low, high) = self._chunk, self._stretch.seen_by_all(self.tile)
        before = clamp(chunk.rank(low) - self.first, 0, self.count)
        after = clamp(chunk.rank(high + 1) - self.first, before, self.count)
        after = let(select(self._scoring.segmented, before, after))
        positions, labels = self.positions, chunk.labels.moved(self.first)
        bounds = {column: self._stretch.bounds(self.tile, column) for column in self._cores.columns}
        with loop(2) as side:
            left = equal(side, 0)
            keys = select(left, 0, after), select(left, before, self.count)
            self.hide(scores, lambda t, c: bounds[c].hold(positions[t], labels[t]), keys=keys)

    def _mask_cells(self, scores: Array) -> None:
        cells, guards = self._chunk.cells.moved(self.first), self._scoring.a.guards
        low, high = (
            {c: self._stretch.known(CELLS + n, self.tile, c) for c in self._cores.columns}
            for n in range(2)
        )
        self.hide(scores, lambda t, c: in_cells(cells[t], low[c], high[c], guards))

    def _mask_unmarked(self, scores: Array) -> None:
        """With marks, a chunk is cut from a band without dilation, and so spans few words."""
        stretch, v = self._stretch, self._cores.v
        words = stretch.space.array(
            ((self._chunk.capacity >> MARK_SHIFT) + 2, stretch.width), "int32"
        )
        first, last = (mark_of(self.positions[t])[0] for t in (0, self.count - 1))
        with loop(stretch.width) as lane:
            row = self._scoring.marks(stretch.row(self.tile, lane))
            with loop(last + 1 - first) as n:
                words[n, lane] = row[index(first) + n]

        def keeps(t: Expr, column: int) -> Expr:
            word, bit = mark_of(self.positions[t])
            return (v.load(words, (word - first, column)) & v.splat(bit, "int32")) != 0

        self.hide(scores, keeps)
