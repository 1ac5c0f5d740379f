"""The queries of one task of tiled attention, and which keys each tile of them may see."""

from dataclasses import dataclass

from longattn.compiler import ir
from longattn.compiler.cpu.program import Workspace, index
from longattn.compiler.ir import Expr, Variable, let, loop, maximum, minimum, when
from longattn.compiler.isa.vector_cores import VectorCores
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.scoring import NOWHERE, Bounds


@dataclass(frozen=True)
class Tiling:
    """What a kernel is built from. No size but `chunk` changes the bits of the forward pass."""

    scoring: CpuScoring
    cores: VectorCores
    chunk: int  # Keys in scratch at a time.
    longest: int  # The most queries per task.


class Stretch:
    """Up to `longest` neighbours on a line, in tiles. They see no key outside `low` to `high`."""

    def __init__(
        self,
        tiling: Tiling,
        space: Workspace,
        head: tuple[Expr, Expr],
        queries: tuple[Expr, Expr, Expr],
        keys: tuple[Expr, Expr],
    ) -> None:
        """Take (batch, head), the queries' (first, count, dilation) and the keys' (begin, end)."""
        self.tiling, self.space, self.width = tiling, space, tiling.cores.width
        self.batch, self.head = head
        self.first, self.count, self.dilation = queries
        self.key_head = let(ir.div(self.head, tiling.scoring.group))
        self.most_tiles = -(-tiling.longest // self.width)
        self.tiles = let(ir.steps(self.count, self.width))
        self.dropout = tiling.scoring.dropout(*head)

        self._bounds = space.array((self.most_tiles, len(Bounds._fields), self.width), "int32")
        self._summaries = space.array((self.most_tiles, 4), "int64")
        low, high = Variable(NOWHERE), Variable(-1)
        with loop(self.tiles) as tile:
            self._summarise(tile, *keys)
            first, last = self.seen_by_some(tile)
            with when(first <= last):
                low.value, high.value = minimum(low.value, first), maximum(high.value, last)
        self.low, self.high = let(low.value), let(high.value)

    def query(self, m: Expr) -> Expr:
        """Return the index of the stretch's query m."""
        return self.first + m * self.dilation

    def row(self, tile: Expr, lane: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the batch, the head and the index of one of a tile's queries."""
        return self.batch, self.head, let(self.query(tile * self.width + lane))

    def live(self, tile: Expr) -> Expr:
        """Return how many of a tile's lanes hold a query."""
        return let(minimum(self.count - tile * self.width, self.width))

    def bounds(self, tile: Expr, column: int) -> Bounds:
        """Return the bounds of one vector of a tile's queries."""
        v = self.tiling.cores.v
        return Bounds(*(let(v.load(self._bounds, (tile, n, column))) for n in range(3)))

    def seen_by_some(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last key that any query of a tile may see."""
        return let(self._summaries[tile, 0]), let(self._summaries[tile, 1])

    def seen_by_all(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last key that lie within the bounds of all its queries."""
        return let(self._summaries[tile, 2]), let(self._summaries[tile, 3])

    def _summarise(self, tile: Expr, begin: Expr, end: Expr) -> None:
        summary = [Variable(start) for start in (NOWHERE, -1, 0, NOWHERE)]
        live = self.live(tile)
        with loop(self.width) as lane:  # Spare lanes repeat the last query.
            query = let(self.query(tile * self.width + minimum(lane, live - 1)))
            bounds = self.tiling.scoring.bounds(self.batch, query, self.dilation)
            for field, value in enumerate(bounds):
                self._bounds[tile, field, lane] = value
            low, high = index(bounds.low), index(bounds.high)
            some = ir.select(low <= high, low, NOWHERE), ir.select(low <= high, high, -1)
            merges = minimum, maximum, maximum, minimum
            for cell, merge, value in zip(summary, merges, (*some, low, high), strict=True):
                cell.value = merge(cell.value, value)
        summary[0].value = maximum(summary[0].value, begin)
        summary[1].value = minimum(summary[1].value, end - 1)
        for field, cell in enumerate(summary):
            self._summaries[tile, field] = cell.value
