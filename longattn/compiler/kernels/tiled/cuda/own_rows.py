"""The tile of tokens that a block owns, its rows, and the bounds of what they see, its columns.

Rows are queries and columns keys, or the reverse for the gradients of the keys.
"""

from collections.abc import Callable

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Array, Expr
from longattn.compiler.isa.warp_cores import WARPS, Cores, Place
from longattn.compiler.kernels.tiled.cuda.grid import Share
from longattn.compiler.scoring import NOWHERE, Bounds, Scoring

_LOW, _HIGH, _LABEL, _POSITION, _MEMBER, _HASH = range(ROW_FIELDS := 6)
#: What the rows have in common. In shared memory, it takes no register while it is not needed.
_SLOT, SPLIT, SPLITS, FIRST, LINE, BATCH, HEAD, _QUERY_HEAD, _LAP, START, COUNT = range(11)
_EMPTY, _IDLE = -1, -2  # The `high` of a row that sees nothing.


class Side:
    """The queries or the keys of one batch item, from a query head on. As it is, all take part."""

    are_keys = False
    #: How many float32 values the arithmetic needs for each column.
    extras = 0

    def __init__(self, scoring: Scoring, batch: Expr, head: Expr) -> None:
        self.scoring, self.batch, self.head = scoring, batch, head
        self.length = cu.cast(scoring.a.keys if self.are_keys else scoring.a.queries, "int32")

    def where(self, place: Place) -> tuple[Expr, Expr, Expr]:
        """Return the batch, the query head and the token, which is the first in place of none."""
        return self.batch, cu.let(self.head + place.member), cu.let(cu.maximum(place.position, 0))

    def fetch(self, place: Place) -> tuple[Expr, list[Expr]]:
        """Start to load what is known of a token. Return if it takes part, and its extras."""
        return place.position >= 0, []


class OwnRows:
    """One tile of a line's rows, for one split of their columns."""

    def __init__(
        self, cores: Cores, share: Share, tile: Expr, split: Expr, table: Array, summaries: Array
    ) -> None:
        self.cores, self.common = cores, summaries.at(WARPS)
        self._table, self._summary = table, summaries.at(cores.thread >> 5)
        with cu.when(cores.thread == 0):
            slot = cu.select(share.splits > 1, share.slot(split, tile * cores.rows), -1)
            line, unit = (share.line.first, share.line.number), (share.batch, share.head)
            for field, value in enumerate((slot, split, share.splits, *line, *unit)):
                self.common[field] = value
        with cu.when(cores.thread < cores.rows):
            row = cu.let(tile * cores.rows + cores.thread, "row")
            member, position = share.line.row(cu.minimum(row, share.rows - 1), 0)
            table[_POSITION, cores.thread] = cu.select(row < share.rows, position, -1)
            table[_MEMBER, cores.thread] = member
        cu.barrier()

    def place(self, row: Expr) -> Place:
        return Place(self._table[_POSITION, row], self._table[_MEMBER, row])

    def slot(self, row: Expr) -> Place:
        """Return where a row's sums go if the columns are split."""
        return Place(cu.select(self._table[_POSITION, row] < 0, -1, self.common[_SLOT] + row))

    @property
    def is_split(self) -> Expr:
        return self.common[_SLOT] >= 0

    def start_lap(
        self, side: Side, lap: Expr, row_hash: Callable[[Expr], Expr], backward: bool
    ) -> None:
        """Work out what each row sees, then what the block and this warp do.

        In the `backward` pass, a row that can see nothing in any lap is idle. It does not slow its
        warp down, and its sums are junk.
        """
        cores, s, table = self.cores, side.scoring, self._table
        self.side = type(side)(s, self.common[BATCH], self.common[_QUERY_HEAD])
        self.lap = self.common[_LAP]
        with cu.when(cores.thread == 0):
            self.common[_QUERY_HEAD], self.common[_LAP] = side.head, lap
        with cu.when(cores.thread < cores.rows):
            place = Place(*map(cu.let, self.place(cores.thread)))
            where = side.batch, side.head + place.member, place.position
            low, high, label = s.bounds(where, s.a.dilation, lap, side.are_keys)
            takes_part = cu.let(side.fetch(place)[0])
            busy = cu.let(cu.all_of(takes_part, low <= high))
            counts = cu.all_of(takes_part, s.boxed) if backward else takes_part
            high = cu.select(busy, high, cu.select(counts, _EMPTY, _IDLE))
            for field, value in enumerate((cu.select(busy, low, NOWHERE), high, label)):
                table[field, cores.thread] = value
            table[_HASH, cores.thread] = row_hash(place.position)
        cu.barrier()
        lowest, highest = cu.Variable(NOWHERE), cu.Variable(-1)
        with cu.unrolled(-(-cores.rows // WARP)) as turn:
            row = cu.mod(turn * WARP + cores.lane, cores.rows)
            lowest.value = cu.minimum(lowest.value, table[_LOW, row])
            highest.value = cu.maximum(highest.value, table[_HIGH, row])
        self.lowest, self.highest = _least(lowest.value), _greatest(highest.value)
        self._summarise_warp()

    def _summarise_warp(self) -> None:
        row = cu.let(self.cores.first_row + cu.mod(self.cores.lane, self.cores.warp_rows))
        fields = _LOW, _HIGH, _LABEL, _POSITION
        low, high, label, position = (cu.let(self._table[field, row]) for field in fields)
        counts = cu.let(high != _IDLE)
        common = _greatest(cu.select(counts, label, -(2**31) + 1))
        alike = cu.any_of(cu.negate(counts), label == common)
        some = _least(low), _greatest(high)
        every = (
            _greatest(cu.select(counts, low, 0)),
            _least(cu.select(alike, cu.select(counts, high, NOWHERE), -1)),
        )
        ends = _least(cu.select(counts, position, NOWHERE)), _greatest(position)
        with cu.when(self.cores.lane == 0):
            self._summary.store_vector(0, [*some, *every])
            self._summary.store_vector(4, [*ends, common, 0])

    def classify(self, columns: Array) -> tuple[Expr, Expr]:
        """Return whether this warp may see any of a tile, and whether any of it is hidden."""
        s, (low, high, *common) = self.side.scoring, self._summary.load_vector(0, 4)
        some, hidden = [], [s.celled, s.marked]
        every = Bounds(common[0], common[1], self._summary[6])
        for first in range(0, self.cores.columns, WARP):
            column = cu.minimum(first + self.cores.lane, self.cores.columns - 1)
            position, label = (cu.let(columns[field, column]) for field in range(2))
            some.append(cu.all_of(low <= position, position <= high))
            hidden.append(cu.negate(every.hold(position, label)))
            if self.side.are_keys:  # Their hulls may hold queries that do not see them.
                cut = cu.Variable(0)
                with cu.when(s.boxed):
                    box = s.box(self.side.where(Place(position)), self.lap).load_vector(0, 2)
                    cut.value = cu.any_of(box[0] > self._summary[4], box[1] < self._summary[5])
                hidden.append(cut.value != 0)
        return cu.warp_any(cu.any_of(*some)), cu.warp_any(cu.any_of(*hidden))

    def bounds(self, r: Expr) -> Bounds:
        """Return the bounds of a thread's `r`th row."""
        return Bounds(*(self._table[field, self.cores.row(r)] for field in (_LOW, _HIGH, _LABEL)))

    def idle(self, r: Expr) -> Expr:
        return self.bounds(r).high == _IDLE

    def hash(self, r: Expr) -> Expr:
        return cu.cast(self._table[_HASH, self.cores.row(r)], "uint32")


def _least(value: Expr) -> Expr:
    return cu.warp_integer("min", value)


def _greatest(value: Expr) -> Expr:
    return cu.warp_integer("max", value)
