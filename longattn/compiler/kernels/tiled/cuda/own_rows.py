"""The tile of tokens that a block owns, its rows, and the bounds of what they see, its columns.

Rows are queries and columns keys, or the reverse for the gradients of the keys.
"""

import functools
from collections.abc import Sequence

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Array, Expr
from longattn.compiler.isa.warp_cores import Cores, Place
from longattn.compiler.kernels.tiled.cuda.grid import Share
from longattn.compiler.scoring import NOWHERE, Bounds, Scoring

_LOW, _HIGH, _LABEL, _POSITION, _MEMBER, _HASH = range(_ROW_FIELDS := 6)
#: What the rows have in common. In shared memory, it takes no register while it is not needed.
START, COUNT, HASHED = range(3)
_OF_SPLIT, _OF_LINE, _OF_UNIT, _OF_LAP, _COMMON_FIELDS = 3, 6, 8, 10, 12
_EMPTY, _IDLE = -1, -2  # The `high` of a row that sees nothing.
_least, _greatest = (functools.partial(cu.warp_integer, operation) for operation in ("min", "max"))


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

    def fetch_all(self, positions: list[Expr]) -> list[tuple[Expr, list[Expr]]]:
        return [self.fetch(Place(position)) for position in positions]

    def score_size(self, extras: list[Expr]) -> Expr:
        """Return how large a token's highest score is known to be."""
        return 0.0


class OwnRows:
    """One tile of a line's rows, for one split of their columns."""

    @staticmethod
    def shapes(cores: Cores) -> list[tuple[int, ...]]:
        """Return those of its int32 `tables`: for each row, for each warp, and for all rows."""
        return [(_ROW_FIELDS, cores.rows), (cores.warps, 8), (_COMMON_FIELDS,)]

    def __init__(
        self, cores: Cores, share: Share, tile: Expr, split: Expr, tables: Sequence[Array]
    ) -> None:
        self.cores = cores
        self._table, self._summaries, self.common = tables
        self._folded = not share.line.a.is_fixed("fold")
        slot = cu.select(share.splits > 1, share.slot(split, tile * cores.rows), -1)
        self._slot, self.split, self.splits = self._put_away(_OF_SPLIT, slot, split, share.splits)
        self.first, self.line = self._put_away(_OF_LINE, share.line.first, share.line.number)
        self.batch, self.head = self._put_away(_OF_UNIT, share.batch, share.head)
        self.is_split = self._slot >= 0
        with cu.when(cores.thread < cores.rows):
            row = cu.let(tile * cores.rows + cores.thread, "row")
            member, position = share.line.row(cu.minimum(row, share.rows - 1), 0)
            self._table[_POSITION, cores.thread] = cu.select(row < share.rows, position, -1)
            self._table[_MEMBER, cores.thread] = member
        cu.barrier()

    def _put_away(self, first: int, *values: Expr) -> Sequence[Expr]:
        """Return the values, for use after the next barrier."""
        with cu.when(self.cores.thread == 0):
            for field, value in enumerate(values, first):
                self.common[field] = value
        return [self.common[first + n] for n in range(len(values))]

    def place(self, row: Expr) -> Place:
        return Place(self._table[_POSITION, row], self._table[_MEMBER, row] if self._folded else 0)

    def slot(self, row: Expr) -> Place:
        """Return where a row's sums go if the columns are split."""
        return Place(cu.select(self._table[_POSITION, row] < 0, -1, self._slot + row))

    def start_lap(self, side: Side, lap: Expr, backward: bool) -> None:
        """Work out what each row sees, then what this warp does.

        In the `backward` pass, a row that can see nothing in any lap is idle. It does not slow its
        warp down, and its sums are junk.
        """
        cores, s, table = self.cores, side.scoring, self._table
        self.dropout = s.dropout(side.batch, side.head)  # With dropout, no heads are folded.
        row_hash = self.dropout.key if side.are_keys else self.dropout.query
        head, self.lap = self._put_away(_OF_LAP, side.head, lap)
        self.side = type(side)(s, self.batch, head)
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
            with cu.when(s.dropping):
                table[_HASH, cores.thread] = row_hash(place.position)
        cu.barrier()
        self._summarise_warp()

    def reach(self) -> tuple[Expr, Expr]:
        """Return the first and the last column that any row may see. A whole warp calls this."""
        cores, lowest, highest = self.cores, cu.Variable(NOWHERE), cu.Variable(-1)
        with cu.unrolled(-(-cores.rows // WARP)) as turn:
            row = cu.mod(turn * WARP + cores.lane, cores.rows)
            lowest.value = cu.minimum(lowest.value, self._table[_LOW, row])
            highest.value = cu.maximum(highest.value, self._table[_HIGH, row])
        return _least(lowest.value), _greatest(highest.value)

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
            self._summaries.store_vector((self.cores.warp, 0), [*some, *every])
            self._summaries.store_vector((self.cores.warp, 4), [*ends, common, 0])

    def classify(self, positions: list[Expr], labels: list[Expr]) -> tuple[Expr, Expr]:
        """Return whether a warp must visit a tile, and whether any of it is hidden from that warp.

        The lanes hold the tile's columns among them. Each answers for the warp with its number.
        """
        s, cores = self.side.scoring, self.cores
        summary = self._summaries.at(cu.mod(cores.lane, cores.warps))
        low, high, *common = summary.load_vector(0, 4)
        present = [cu.select(position < 0, NOWHERE, position) for position in positions]
        first = _least(functools.reduce(cu.minimum, present))
        last, label = _greatest(functools.reduce(cu.maximum, positions)), cu.shuffle(labels[0], 0)
        uneven = cu.any_of(*(x < 0 for x in positions), *(x != label for x in labels))
        every = Bounds(common[0], common[1], summary[6])
        whole = every.hold(first, label) & every.hold(last, label)
        hidden = cu.Variable(cu.any_of(s.celled, s.marked, cu.warp_any(uneven)), "int32")
        if self.side.are_keys:  # Their hulls may hold queries that do not see them.
            with cu.when(s.boxed):
                for position in positions:
                    box = s.box(self.side.where(Place(position)), self.lap).load_vector(0, 2)
                    cut = cu.any_of(_greatest(box[0]) > summary[4], _least(box[1]) < summary[5])
                    hidden.value |= cu.cast(cut, "int32")
        some = cu.cast(cu.all_of(low <= last, first <= high), "int32")
        some = cu.warp_reduce(some, cu.maximum, cores.together)
        return some != 0, cu.any_of(hidden.value != 0, cu.negate(whole))

    def bounds(self, r: Expr) -> Bounds:
        """Return the bounds of a thread's `r`th row."""
        return Bounds(*(self._table[field, self.cores.row(r)] for field in (_LOW, _HIGH, _LABEL)))

    def idle(self, r: Expr) -> Expr:
        return self.bounds(r).high == _IDLE

    def hash(self, r: Expr) -> Expr:
        return cu.cast(self._table[_HASH, self.cores.row(r)], "uint32")
