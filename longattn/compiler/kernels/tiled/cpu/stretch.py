"""The rows of one task of tiled attention, and which keys each tile of them may see."""

from collections.abc import Callable, Sequence
from functools import reduce

from longattn._spec.signatures.attention import CELL_HIGH, CELL_LOW
from longattn.compiler import ir
from longattn.compiler.cpu.program import Workspace, index
from longattn.compiler.ir import Declared, Expr, Variable, let, loop, maximum, minimum, when
from longattn.compiler.isa.cpu_cores import cores_for
from longattn.compiler.isa.vectors import Vectors
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.kernels.cpu_shares import Share
from longattn.compiler.scoring import NOWHERE, Bounds

HEAD, QUERY, CELLS = 3, 4, 5  # What is known of a row, after its bounds. Its cells take two.


class Tiling:
    """What a kernel is built from.

    `chunk` changes the bits of the forward pass. So does `longest` where keys are listed or split,
    as chunks and splits then start at a stretch's first key.
    """

    def __init__(
        self, a: Declared, v: Vectors, widest: int, rows: int, vectors: int, chunk: int, block: int
    ) -> None:
        self.scoring, self.cores = CpuScoring(a, v, widest), cores_for(v, rows, vectors, widest)
        self.chunk, self.longest = chunk, block  # Keys in scratch at a time, and rows per task.
        self.cores.declare()


class Stretch:
    """Up to `longest` neighbouring rows of a line, in tiles."""

    def __init__(
        self, tiling: Tiling, space: Workspace, share: Share, keys: tuple[Expr, Expr]
    ) -> None:
        """Take a share's rows against the keys `[begin, end)`."""
        self.tiling, self.space, self.width = tiling, space, tiling.cores.width
        self.share, self.batch, self.head, self._keys = share, share.batch, share.head, keys
        self.count, self.dilation = share.count, share.line.dilation
        self.key_head = let(ir.div(self.head, tiling.scoring.group))
        self.most_tiles = -(-tiling.longest // self.width)
        self.tiles = let(ir.steps(self.count, self.width))
        self.dropout = share.s.dropout(self.batch, self.head)  # With dropout, no heads are folded.
        self._known = space.array((CELLS + 2, self.most_tiles * self.width), "int32")
        self._summaries = space.array((self.most_tiles, 6), "int64")

        fold = tiling.scoring.a.fold
        step, member = (Variable(x) for x in ir.unravel(share.skipped, fold))
        with loop(self.tiles * self.width) as m:  # Spare lanes repeat the last row.
            self._known[HEAD, m] = self.head + member.value
            self._known[QUERY, m] = share.line.token(step.value)
            member.value += index(m + 1 < self.count)
            step.value += index(member.value >= fold)
            member.value = ir.select(member.value >= fold, 0, member.value)

    def row(self, tile: Expr, lane: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the batch, the head and the query of one of a tile's rows."""
        head, query = (let(index(self._known[n, tile * self.width + lane])) for n in (HEAD, QUERY))
        return self.batch, head, query

    def live(self, tile: Expr) -> Expr:
        """Return how many of a tile's lanes hold a row."""
        return let(minimum(self.count - tile * self.width, self.width))

    def known(self, field: int, tile: Expr, column: int) -> Expr:
        """Return a field for one vector of a tile's rows."""
        return let(self.tiling.cores.v.load(self._known, (field, tile * self.width + column)))

    def bounds(self, tile: Expr, column: int) -> Bounds:
        return Bounds(*(self.known(field, tile, column) for field in range(HEAD)))

    def seen_by_some(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last key that any row of a tile may see."""
        return let(self._summaries[tile, 0]), let(self._summaries[tile, 1])

    def seen_by_all(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last key that lie within the bounds of all its rows."""
        return let(self._summaries[tile, 2]), let(self._summaries[tile, 3])

    def seen_by_halves(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the last key that a tile's early rows may see, and the first that its late may."""
        return let(self._summaries[tile, 5]), let(self._summaries[tile, 4])

    def seen_among(self, tiles: tuple[Expr, Expr], low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last key from `low` to `high` that a row of some tiles may see.

        Boxes may leave wide gaps between the rows of one tile.
        """
        v = self.tiling.cores.v
        low, high = (let(v.splat(x, "int32")) for x in (low, high))
        first, last = (Variable(v.splat(x, "int32"), v.of("int32")) for x in (NOWHERE, -1))
        with loop(*tiles) as tile:
            for column in self.tiling.cores.columns:
                bounds = self.bounds(tile, column)
                own = let(maximum(bounds.low, low)), let(minimum(bounds.high, high))
                first.value = minimum(first.value, ir.select(own[0] <= own[1], own[0], NOWHERE))
                last.value = maximum(last.value, ir.select(own[0] <= own[1], own[1], -1))
        return index(v.reduce(first.value, minimum)), index(v.reduce(last.value, maximum))

    def start_lap(self, lap: Expr) -> tuple[Expr, Expr]:
        """Find the bounds for one lap. Return the first and the last key that any row may see."""
        low, high = Variable(NOWHERE), Variable(-1)
        with loop(self.tiles) as tile:
            self._bound(tile, lap)
            self._summarise(tile)
            first, last = self.seen_by_some(tile)
            with when(first <= last):
                low.value, high.value = minimum(low.value, first), maximum(high.value, last)
        return let(low.value), let(high.value)

    def narrow(self, low: Expr, high: Expr) -> None:
        """Hide all keys but those from `low` to `high`, for the rest of the lap."""
        with loop(self.tiles * self.width) as m:
            self._known[0, m] = maximum(index(self._known[0, m]), low)
            self._known[1, m] = minimum(index(self._known[1, m]), high)
        with loop(self.tiles) as tile:
            self._summarise(tile)

    def _bound(self, tile: Expr, lap: Expr) -> None:
        s = self.tiling.scoring
        with loop(self.width) as lane:
            where, m = self.row(tile, lane), let(tile * self.width + lane)
            for field, value in enumerate(s.bounds(where, self.dilation, lap)):
                self._known[field, m] = value
            with when(s.celled):
                box = s.box(where, lap)
                self._known[CELLS, m], self._known[CELLS + 1, m] = box[CELL_LOW], box[CELL_HIGH]

    def _summarise(self, tile: Expr) -> None:
        cores, live = self.tiling.cores, self.live(tile)
        v, bounds = cores.v, [self.bounds(tile, column) for column in cores.columns]

        def overall(merge: Callable[..., Expr], start: int, vectors: Sequence[Expr]) -> Expr:
            return index(v.reduce(reduce(merge, vectors, v.splat(start, "int32")), merge))

        firsts = [let(ir.select(low <= high, low, NOWHERE)) for low, high, _ in bounds]
        lasts = [let(ir.select(low <= high, high, -1)) for low, high, _ in bounds]
        late_first = overall(minimum, NOWHERE, firsts[cores.early :])
        summary = (
            maximum(overall(minimum, NOWHERE, firsts), self._keys[0]),
            minimum(overall(maximum, -1, lasts), self._keys[1] - 1),
            overall(maximum, 0, [each.low for each in bounds]),
            overall(minimum, NOWHERE, [each.high for each in bounds]),
            ir.select(live > cores.early * v.lanes, late_first, NOWHERE),
            overall(maximum, -1, lasts[: cores.early]),
        )
        for field, value in enumerate(summary):
            self._summaries[tile, field] = value
