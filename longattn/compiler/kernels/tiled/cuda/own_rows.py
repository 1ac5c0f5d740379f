"""The tile of tokens that a block owns, its rows, and the bounds of what they see, its columns.

Rows are queries and columns keys, or the reverse for the gradients of the keys.
"""

from collections.abc import Callable

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Array, Expr
from longattn.compiler.isa.warp_cores import Cores
from longattn.compiler.scoring import NOWHERE, Bounds, Scoring

_LOW, _HIGH, _LABEL, _POSITION, _HASH = range(ROW_FIELDS := 5)


class Side:
    """The queries or the keys of one batch item and query head. As it is, all take part."""

    are_keys = False
    #: How many float32 values the arithmetic needs for each column.
    extras = 0

    def __init__(self, scoring: Scoring, batch: Expr, head: Expr) -> None:
        self.scoring, self.batch, self.head = scoring, batch, head
        self.length = cu.cast(scoring.a.keys if self.are_keys else scoring.a.queries, "int32")

    def fetch(self, position: Expr, wanted: Expr) -> tuple[Expr, list[Expr]]:
        """Start to load what is known of a token. Return if it takes part, and its extras."""
        return wanted, []


class OwnRows:
    """One tile of a line that starts at `first`. A row that sees nothing is idle."""

    def __init__(self, cores: Cores, side: Side, first: Expr, length: Expr, tile: Expr) -> None:
        self.cores, self.side, self._dilation = cores, side, side.scoring.a.dilation
        self._count = cu.let(length - tile * cores.rows, "count")
        skipped = cu.minimum(tile * cores.rows, length - 1)
        self.origin = cu.let(first + skipped * self._dilation, "origin")

    def find_position(self, row: Expr) -> Expr:
        """Return -1 past the end of the line."""
        return cu.select(row < self._count, self.origin + row * self._dilation, -1)

    def find_bounds(self, table: Array, summaries: Array, masks_idle: bool) -> None:
        """Work out what each row sees, then what the block and this warp do.

        Unless `masks_idle`, idle rows do not slow their warp down, and their sums are junk.
        """
        cores, side = self.cores, self.side
        self._table, self._summary = table, summaries.at(cores.thread >> 5)
        with cu.when(cores.thread < cores.rows):
            position = cu.let(self.find_position(cores.thread))
            low, high, label = side.scoring.bounds(
                side.batch, position, self._dilation, side.are_keys
            )
            busy = cu.let(cu.all_of(side.fetch(position, position >= 0)[0], low <= high))
            values = cu.select(busy, low, NOWHERE), cu.select(busy, high, -1), label, position
            for field, value in enumerate(values):
                table[field, cores.thread] = value
        cu.barrier()
        lowest, highest = cu.Variable(NOWHERE), cu.Variable(-1)
        with cu.unrolled(-(-cores.rows // WARP)) as turn:
            row = cu.mod(turn * WARP + cores.lane, cores.rows)
            lowest.value = cu.minimum(lowest.value, table[_LOW, row])
            highest.value = cu.maximum(highest.value, table[_HIGH, row])
        self.lowest, self.highest = _least(lowest.value), _greatest(highest.value)
        self._summarise_warp(masks_idle)

    def _summarise_warp(self, masks_idle: bool) -> None:
        row = cu.let(self.cores.first_row + cu.mod(self.cores.lane, self.cores.warp_rows))
        low, high, label = (cu.let(self._table[field, row]) for field in (_LOW, _HIGH, _LABEL))
        counts = cu.let((self.position(row) if masks_idle else high) >= 0)
        common = _greatest(cu.select(counts, label, -(2**31) + 1))
        alike = cu.any_of(cu.negate(counts), label == common)
        some = _least(low), _greatest(high)
        every = (
            _greatest(cu.select(counts, low, 0)),
            _least(cu.select(alike, cu.select(counts, high, NOWHERE), -1)),
        )
        with cu.when(self.cores.lane == 0):
            self._summary.store_vector(0, [*some, *every])
            self._summary[4] = common

    def classify(self, columns: Array) -> tuple[Expr, Expr]:
        """Return whether this warp may see any of a tile, and whether any of it is hidden."""
        low, high, *common = self._summary.load_vector(0, 4)
        some, hidden, every = [], [], Bounds(common[0], common[1], self._summary[4])
        for first in range(0, self.cores.columns, WARP):
            column = cu.minimum(first + self.cores.lane, self.cores.columns - 1)
            position, label = (cu.let(columns[field, column]) for field in range(2))
            some.append(cu.all_of(low <= position, position <= high))
            hidden.append(cu.negate(every.hold(position, label)))
        return cu.warp_any(cu.any_of(*some)), cu.warp_any(cu.any_of(*hidden))

    def bounds(self, r: Expr) -> Bounds:
        """Return the bounds of a thread's `r`th row."""
        return Bounds(*(self._table[field, self.cores.row(r)] for field in (_LOW, _HIGH, _LABEL)))

    def idle(self, r: Expr) -> Expr:
        return self.bounds(r).high < 0

    def position(self, row: Expr) -> Expr:
        """`find_position`, as `find_bounds` has stored it."""
        return self._table[_POSITION, row]

    def store_hashes(self, row_hash: Callable[[Expr], Expr]) -> None:
        with cu.when(self.cores.thread < self.cores.rows):
            self._table[_HASH, self.cores.thread] = row_hash(self.position(self.cores.thread))

    def hash(self, r: Expr) -> Expr:
        return cu.cast(self._table[_HASH, self.cores.row(r)], "uint32")


def _least(value: Expr) -> Expr:
    return cu.warp_integer("min", value)


def _greatest(value: Expr) -> Expr:
    return cu.warp_integer("max", value)
