"""Which tiles a block visits, and which of their elements count.

A block owns a tile of tokens, its rows, and visits the tokens that they see, its columns. Rows
are queries and columns keys, or the reverse for the gradients of the keys: launch code then
mirrors the pattern, so nothing here depends on the direction.

Rows come from one line: a residue class of a dilated window, or one block of a block layout.
Columns are numbered by slots. A window's slots step through one residue class, and a layout's
through its listed blocks laid end to end, so small blocks still make full tiles.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from longattn._spec.limits import MAX_LENGTH
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Array, Expr
from longattn.compiler.isa.cores import WARPS, Cores, Rows

_NOWHERE = MAX_LENGTH  # Past every position.
_LABEL, _FIRST, _END = range(3)  # The fields of a segment.
#: Columns are described two tiles ahead of the arithmetic, and copied one ahead.
DESCRIBED, COPIED = 3, 2


class Pattern:
    """Declares the arguments that say what a row sees. An absent tensor has no elements."""

    def __init__(self) -> None:
        self.segmented, self.masked, *n = cu.sizes("segmented masked n0 n1 n2 n3 n4 n5")
        self.row_segments = _table("row_segments", self.segmented, n[0], n[5])
        self.column_segments = _table("column_segments", self.segmented, n[1], n[5])
        self.key_mask = cu.tensor("key_mask", (self.masked, n[2]), "bool", "contiguous")
        self.pointers, self.indices = _table("pointers", n[3]), _table("indices", n[4])
        self.block_size = cu.scalar("block_size")  # 0 for a window.
        self.head_lines = cu.scalar("head_lines")  # From one head's pointers to the next head's.
        # Row i sees the columns from i + offset - before to i + offset + after, in its line.
        self.offset = cu.scalar("offset")
        self.before, self.after = cu.scalar("before", "int64"), cu.scalar("after", "int64")
        self.dilation = cu.scalar("dilation")
        self.lines, self.line_length = cu.scalar("lines"), cu.scalar("line_length")

    def tiles(self, rows: int) -> Expr:
        return self.lines * cu.ceil_div(self.line_length, rows)


def _table(name: str, *shape: Expr) -> Array:
    return cu.tensor(name, shape, "int32", "contiguous")


class Side:
    """The queries or the keys of one batch item. As it is, every token takes part."""

    #: How many float32 values the arithmetic needs for each column.
    extras = 0

    def __init__(self, length: Expr) -> None:
        self.length = cu.cast(length, "int32")

    def fetch(self, position: Expr, wanted: Expr) -> tuple[Expr, list[Expr]]:
        """Start to load what is known of a token. Return if it takes part, and its extras."""
        return wanted, []


@dataclass(frozen=True)
class Scratch:
    """The walk's shared memory. The arithmetic needs nearly all the registers."""

    rows: Array  # (5, rows): the lowest and highest position seen, label, position and hash.
    summaries: Array  # (WARPS, 8): what some rows of a warp see, what all do, and their label.
    columns: Array  # (DESCRIBED, 3, columns): position, or -1 to leave it out; label; hash.
    extras: Array  # (DESCRIBED, extras, columns)

    @staticmethod
    def shapes(cores: Cores, extras: int) -> list[tuple[tuple[int, ...], str]]:
        return [
            ((5, cores.rows), "int32"),
            ((WARPS, 8), "int32"),
            ((DESCRIBED, 3, cores.columns), "int32"),
            ((DESCRIBED, extras, cores.columns), "float32"),
        ]


class OwnRows:
    """A block's rows. A row that sees nothing is idle: kernels compute junk and store zeros."""

    def __init__(self, cores: Cores, pattern: Pattern, side: Side, batch: Expr, tile: Expr) -> None:
        self.cores, self.pattern, self._side, self.batch = cores, pattern, side, batch
        per_line = cu.let(cu.ceil_div(pattern.line_length, cores.rows))
        self.line = cu.let(cu.div(tile, per_line), "line")
        listed = pattern.block_size > 0
        start = cu.let(cu.select(listed, self.line * pattern.block_size, self.line))
        rest = cu.ceil_div(side.length - start, pattern.dilation)
        length, skipped = cu.let(cu.minimum(rest, pattern.line_length)), cu.mod(tile, per_line)
        self._count = cu.let(length - skipped * cores.rows, "count")
        first = cu.minimum(skipped * cores.rows, length - 1)
        self.origin = cu.let(start + first * pattern.dilation, "origin")

    def find_position(self, row: Expr) -> Expr:
        """Return -1 past the end of the line."""
        return cu.select(row < self._count, self.origin + row * self.pattern.dilation, -1)

    def find_bounds(self, scratch: Scratch, columns: Expr) -> None:
        """Work out what each row sees, then what the block and this warp do."""
        bounds, cores = scratch.rows, self.cores
        self._bounds, self._summary = bounds, scratch.summaries.at(cores.thread >> 5)
        with cu.when(cores.thread < cores.rows):
            for field, value in enumerate(self._bounds_of(cores.thread, columns)):
                bounds[field, cores.thread] = value
        cu.barrier()
        lowest, highest = cu.Variable(_NOWHERE), cu.Variable(-1)
        with cu.unrolled(-(-cores.rows // WARP)) as turn:
            row = cu.mod(turn * WARP + cores.lane, cores.rows)
            lowest.value = cu.minimum(lowest.value, bounds[0, row])
            highest.value = cu.maximum(highest.value, bounds[1, row])
        self.lowest, self.highest = _least(lowest.value), _greatest(highest.value)
        self._summarise_warp()

    def _bounds_of(self, row: Expr, columns: Expr) -> tuple[Expr, ...]:
        pattern, position = self.pattern, cu.let(self.find_position(row))
        centre = cu.cast(position + pattern.offset, "int64")
        low = cu.Variable(_clamp(centre - pattern.before, 0, _NOWHERE))
        high = cu.Variable(_clamp(centre + pattern.after, -1, columns - 1))
        label = cu.Variable(0)
        with cu.when(cu.all_of(position >= 0, pattern.segmented > 0)):
            segment = pattern.row_segments.at(self.batch, position)
            label.value = segment[_LABEL]
            low.value = cu.maximum(low.value, segment[_FIRST])
            high.value = cu.minimum(high.value, segment[_END] - 1)
        takes_part, _ = self._side.fetch(position, position >= 0)
        busy = cu.let(cu.all_of(takes_part, low.value <= high.value))
        reach = cu.select(busy, low.value, _NOWHERE), cu.select(busy, high.value, -1)
        return *reach, label.value, position

    def _summarise_warp(self) -> None:
        row = cu.let(self.cores.first_row + cu.mod(self.cores.lane, self.cores.warp_rows))
        low, high, label = (cu.let(self._bounds[field, row]) for field in range(3))
        busy = high >= 0
        common = _greatest(cu.select(busy, label, -(2**31) + 1))
        alike = cu.any_of(cu.negate(busy), label == common)
        some = _least(low), _greatest(high)
        every = (
            _greatest(cu.select(busy, low, 0)),
            _least(cu.select(alike, cu.select(busy, high, _NOWHERE), -1)),
        )
        with cu.when(self.cores.lane == 0):
            self._summary.store_vector(0, [*some, *every])
            self._summary[4] = common

    def classify(self, columns: Array) -> tuple[Expr, Expr]:
        """Return whether this warp may see any of a tile, and whether any of it is hidden."""
        low, high, common_low, common_high = self._summary.load_vector(0, 4)
        some, hidden = [], []
        for first in range(0, self.cores.columns, WARP):
            column = cu.minimum(first + self.cores.lane, self.cores.columns - 1)
            position, label = (cu.let(columns[field, column]) for field in range(2))
            some.append(_within(position, low, high))
            hidden.append(cu.negate(_within(position, common_low, common_high)))
            hidden.append(cu.let(label != self._summary[4]))
        return cu.warp_any(cu.any_of(*some)), cu.warp_any(cu.any_of(*hidden))

    def sees(self, r: Expr, position: Expr, label: Expr) -> Expr:
        low, high, own = (self._bounds[field, self.cores.row(r)] for field in range(3))
        return cu.let(low <= position) & cu.let(position <= high) & cu.let(own == label)

    def position(self, row: Expr) -> Expr:
        """`find_position`, as `find_bounds` has stored it."""
        return self._bounds[3, row]

    def store_hashes(self, row_hash: Callable[[Expr], Expr]) -> None:
        with cu.when(self.cores.thread < self.cores.rows):
            self._bounds[4, self.cores.thread] = row_hash(self.position(self.cores.thread))

    def hash(self, r: Expr) -> Expr:
        return cu.cast(self._bounds[4, self.cores.row(r)], "uint32")

    def idle(self, r: Expr) -> Expr:
        return self._bounds[1, self.cores.row(r)] < 0


@dataclass(frozen=True)
class Visit:
    """One tile of columns, ready in shared memory."""

    rows: OwnRows
    tiles: list[Array]
    columns: Array
    extras: Array
    on_edge: Expr  # Whether any of this warp's elements is hidden.

    def hide(self, scores: Array, value: float) -> None:
        """Overwrite the elements that the pattern hides."""
        cores = self.rows.cores
        with cu.when(self.on_edge), cu.each(cores.thread_columns, cores.thread_rows) as (c, r):
            position, label = (self.columns[field, cores.column(c)] for field in range(2))
            scores[r, c] = cu.select(self.rows.sees(r, position, label), scores[r, c], value)

    def hash(self, c: Expr) -> Expr:
        return cu.cast(self.columns[2, self.rows.cores.column(c)], "uint32")

    def extra(self, field: int, c: Expr) -> Expr:
        return self.extras[field, self.rows.cores.column(c)]


class Walk:
    """Brings one head's columns into shared memory, a tile at a time, ahead of the arithmetic."""

    def __init__(
        self,
        rows: OwnRows,
        side: Side,
        head: Expr,
        scratch: Scratch,
        sources: list[tuple[Array, Rows]],
        column_hash: Callable[[Expr], Expr],
    ) -> None:
        """Fetch the first tile. Each source is COPIED tiles and the rows that fill them.

        After this, all copies that the block has started are complete.
        """
        self._rows, self._cores, self._pattern = rows, rows.cores, rows.pattern
        self._side, self._scratch, self._sources, self._hash = side, scratch, sources, column_hash
        # A window's first position, or the index of a layout's first block.
        self._first, self._slots = cu.Variable(0, name="first"), cu.Variable(0, name="slots")
        self._block = cu.Variable(0, name="block")
        with cu.when(rows.lowest <= rows.highest):
            cu.branch(self._listed, lambda: self._find_blocks(head), self._find_band)
        with cu.loop(0, DESCRIBED - 1, unroll=1) as step, self._describing(step):
            pass
        cu.barrier()
        self._copy(0)
        _finish_copies()

    @contextlib.contextmanager
    def visits(self) -> Iterator[Visit]:
        """`with walk.visits() as visit`: the body runs for each tile that this warp may see."""
        with cu.loop(0, cu.ceil_div(self._slots.value, self._cores.columns), unroll=1) as step:
            self._copy(step + 1)
            with self._describing(step + 2):
                columns, extras = self._description(step)
                some, hidden = self._rows.classify(columns)
                with cu.when(some):
                    tiles = [stages.at(cu.mod(step, COPIED)) for stages, _ in self._sources]
                    yield Visit(self._rows, tiles, columns, extras, hidden)
            _finish_copies()

    @property
    def _listed(self) -> Expr:
        return self._pattern.block_size > 0

    def _find_band(self) -> None:
        rows, dilation = self._rows, self._pattern.dilation
        first = cu.let(rows.lowest + (rows.origin + self._pattern.offset - rows.lowest) % dilation)
        self._first.value = first
        with cu.when(first <= rows.highest):
            self._slots.value = cu.div(rows.highest - first, dilation) + 1

    def _find_blocks(self, head: Expr) -> None:
        """Take the line's list, less the blocks outside the rows' bounds."""
        pattern, rows, size = self._pattern, self._rows, self._pattern.block_size
        line = cu.let(head * pattern.head_lines + rows.line)
        first, end = self._first, cu.Variable(pattern.pointers[line + 1])
        first.value = pattern.pointers[line]
        with cu.when(rows.lowest >= size):
            first.value = self._search(first.value, end.value, cu.div(rows.lowest, size))
        with cu.when(rows.highest < self._side.length - 1):
            end.value = self._search(first.value, end.value, cu.div(rows.highest, size) + 1)
        self._slots.value = cu.minimum((end.value - first.value) * size, self._side.length)
        self._load_block(self._cores.thread)

    def _search(self, first: Expr, end: Expr, block: Expr) -> Expr:
        """Return the first index in a range whose block is at least `block`."""
        low, high = cu.Variable(first), cu.Variable(end)
        with cu.repeat_while(low.value < high.value):
            middle = cu.let(low.value + ((high.value - low.value) >> 1))
            below = cu.let(self._pattern.indices[middle] < block)
            low.value = cu.select(below, middle + 1, low.value)
            high.value = cu.select(below, high.value, middle)
        return low.value

    def _load_block(self, slot: Expr) -> None:
        with cu.when(slot < self._slots.value):
            index = self._first.value + cu.div(slot, self._pattern.block_size)
            self._block.value = self._pattern.indices[index]

    def _position(self, step: Expr) -> Expr:
        """Return the position of this thread's column in a tile, or -1. Steps come in order."""
        cores, pattern, position = self._cores, self._pattern, cu.Variable(-1, name="position")
        slot = cu.let(step * cores.columns + cores.thread, "slot")

        def from_list() -> None:
            size = pattern.block_size
            found = cu.let(self._block.value * size + cu.mod(slot, size))
            position.value = cu.select(found < self._side.length, found, -1)
            self._load_block(slot + cores.columns)

        def from_band() -> None:
            position.value = self._first.value + slot * pattern.dilation

        with cu.when(cu.all_of(cores.thread < cores.columns, slot < self._slots.value)):
            cu.branch(self._listed, from_list, from_band)
        return cu.let(position.value)

    @contextlib.contextmanager
    def _describing(self, step: Expr) -> Iterator[None]:
        """Describe a tile's columns, a thread to each. The loads are in flight during the body."""
        thread, position = self._cores.thread, self._position(step)
        takes_part, values = self._side.fetch(position, position >= 0)
        with cu.when(thread < self._cores.columns):
            columns, _ = self._description(step)
            columns[0, thread], columns[2, thread] = position, self._hash(position)
            self._copy_label(columns.at(1, thread), position)
        yield
        with cu.when(thread < self._cores.columns):
            columns, extras = self._description(step)
            with cu.when(cu.negate(takes_part)):
                columns[0, thread] = -1
            for field, value in enumerate(values):
                extras[field, thread] = value

    def _copy_label(self, to: Array, position: Expr) -> None:
        def from_segments() -> None:
            label = self._pattern.column_segments.address(self._rows.batch, position, _LABEL)
            cu.ptx("cp.async.ca.shared.global", to.address(), label, 4, cu.const(4, "uint32"))

        def zero() -> None:
            to[()] = 0

        cu.branch(cu.all_of(position >= 0, self._pattern.segmented > 0), from_segments, zero)

    def _description(self, step: Expr) -> tuple[Array, Array]:
        place = cu.let(cu.mod(step, DESCRIBED))
        return self._scratch.columns.at(place), self._scratch.extras.at(place)

    def _copy(self, step: Expr) -> None:
        """Start to copy a tile. Columns that are left out become zeros, whatever they hold."""
        with cu.when(step * self._cores.columns < self._slots.value):
            columns, _ = self._description(step)
            pairs = [(stages.at(cu.mod(step, COPIED)), rows) for stages, rows in self._sources]
            self._cores.copy(self._cores.columns, lambda column: columns[0, column], *pairs)


def _finish_copies() -> None:
    cu.ptx("cp.async.wait_all")
    cu.barrier()


def _within(position: Expr, low: Expr, high: Expr) -> Expr:
    return cu.all_of(low <= position, position <= high)


def _clamp(wide: Expr, low: Expr, high: Expr) -> Expr:
    bounded = cu.minimum(cu.maximum(wide, cu.cast(low, "int64")), cu.cast(high, "int64"))
    return cu.cast(bounded, "int32")


def _least(value: Expr) -> Expr:
    return cu.warp_integer("min", value)


def _greatest(value: Expr) -> Expr:
    return cu.warp_integer("max", value)
