"""Which tiles of columns a block visits, and which of their elements count.

Columns are numbered. A window's numbers step through one residue class, and a layout's through its
listed blocks laid end to end, so small blocks still make full tiles.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from longattn._spec.signatures import attention as fields
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.ir import bisect, given
from longattn.compiler.isa.warp_cores import WARPS, Cores, Place, Rows
from longattn.compiler.kernels.tiled.cuda.own_rows import (
    COUNT,
    FIRST,
    LINE,
    ROW_FIELDS,
    SPLIT,
    SPLITS,
    START,
    OwnRows,
    Side,
)
from longattn.compiler.kernels.tiled.cuda.visit import COLUMN_FIELDS, HASH, LABEL, POSITION, Visit
from longattn.compiler.scoring import Dropout

#: Columns are described two tiles ahead of the arithmetic, and copied one ahead.
DESCRIBED, COPIED = 3, 2


@dataclass(frozen=True)
class Scratch:
    """The walk's shared memory. The arithmetic needs nearly all the registers."""

    rows: Array  # (ROW_FIELDS, rows): what `OwnRows` knows of each.
    summaries: Array  # (WARPS + 2, 8): what each warp's rows see, and what all rows share.
    columns: Array  # (DESCRIBED, COLUMN_FIELDS, columns)
    extras: Array  # (DESCRIBED, extras, columns)

    @staticmethod
    def shapes(cores: Cores, extras: int) -> list[tuple[tuple[int, ...], str]]:
        return [
            ((ROW_FIELDS, cores.rows), "int32"),
            ((WARPS + 2, 8), "int32"),
            ((DESCRIBED, COLUMN_FIELDS, cores.columns), "int32"),
            ((DESCRIBED, extras, cores.columns), "float32"),
        ]


class Walk:
    """Brings one head's columns into shared memory, a tile at a time, ahead of the arithmetic."""

    def __init__(
        self,
        rows: OwnRows,
        side: Side,
        scratch: Scratch,
        sources: list[tuple[Array, Rows]],
        dropout: Dropout,
    ) -> None:
        """Fetch the first tile. Each source is COPIED tiles and the rows that fill them.

        After this, all copies that the block has started are complete.
        """
        self._rows, self._cores, self._side, self._scratch = rows, rows.cores, side, scratch
        a = self._a = side.scoring.a
        self._sources, self._listed = sources, given(a.lists)
        self._dropout = dropout
        self._offset, self._segments, self._hash = (
            (a.q_offset, a.key_segments, dropout.key)
            if side.are_keys
            else (-a.q_offset, a.query_segments, dropout.query)
        )
        # A window's first position or the index of a layout's first block, and the columns.
        first, count = cu.Variable(0, name="first"), cu.Variable(0, name="count")
        with cu.when(rows.lowest <= rows.highest):
            cu.branch(
                self._listed,
                lambda: self._find_blocks(first, count),
                lambda: self._find_band(first, count),
            )
        with cu.when(self._cores.thread == 0):
            rows.common[START], rows.common[COUNT] = first.value, count.value
        cu.barrier()
        self._first, self._count = rows.common[START], rows.common[COUNT]
        self._block = cu.Variable(0, name="block")
        with cu.when(self._listed):
            self._load_block(self._cores.thread)
        with cu.loop(0, DESCRIBED - 1, unroll=1) as step, self._describing(step):
            pass
        cu.barrier()
        self._copy(0)
        _finish_copies()

    @contextlib.contextmanager
    def visits(self) -> Iterator[Visit]:
        """`with walk.visits() as visit`: the body runs for each tile that this warp may see."""
        steps = cu.let(cu.ceil_div(self._count, self._cores.columns))
        with cu.loop(0, steps, unroll=1) as step:
            self._copy(step + 1)
            with self._describing(step + 2):
                columns, extras = self._description(step)
                some, hidden = self._rows.classify(columns)
                with cu.when(some):
                    tiles = [stages.at(cu.mod(step, COPIED)) for stages, _ in self._sources]
                    yield Visit(self._rows, self._dropout, tiles, columns, extras, hidden)
            _finish_copies()

    def _find_band(self, first: cu.Variable, count: cu.Variable) -> None:
        rows, dilation = self._rows, self._a.dilation
        first.value = rows.lowest + (rows.common[FIRST] + self._offset - rows.lowest) % dilation
        with cu.when(first.value <= rows.highest):
            total = cu.let(cu.div(rows.highest - first.value, dilation) + 1)
            skipped, count.value = self._split(total, self._cores.columns)
            first.value += skipped * dilation

    def _find_blocks(self, first: cu.Variable, count: cu.Variable) -> None:
        """Take the line's list, less the blocks outside the rows' bounds."""
        rows, side, size = self._rows, self._side, self._a.listed_size
        own = side.scoring.of_head(self._a.lists, side.batch, side.head).at(rows.common[LINE])
        first.value, end = own[0], cu.Variable(own[1])
        with cu.when(rows.lowest >= size):
            first.value = self._search(first.value, end.value, cu.div(rows.lowest, size))
        with cu.when(rows.highest < side.length - 1):
            end.value = self._search(first.value, end.value, cu.div(rows.highest, size) + 1)
        skipped, blocks = self._split(cu.let(end.value - first.value), 1)
        first.value += skipped
        count.value = cu.minimum(blocks * size, side.length)

    def _split(self, count: Expr, unit: int) -> tuple[Expr, Expr]:
        """Return how many of `count` the earlier splits take, in whole units, and this one."""
        each = cu.let(cu.ceil_div(cu.ceil_div(count, unit), self._rows.common[SPLITS]) * unit)
        skipped = cu.let(cu.minimum(self._rows.common[SPLIT] * each, count))
        return skipped, cu.let(cu.minimum(count - skipped, each))

    def _search(self, first: Expr, end: Expr, block: Expr) -> Expr:
        """Return the first index in a range whose block is at least `block`."""
        return bisect(first, end, lambda entry: self._a.indices[entry] < block)

    def _load_block(self, number: Expr) -> None:
        with cu.when(number < self._count):
            index = self._first + cu.div(number, self._a.listed_size)
            self._block.value = self._a.indices[index]

    def _position(self, step: Expr) -> Expr:
        """Return the position of this thread's column in a tile, or -1. Steps come in order."""
        cores, a, position = self._cores, self._a, cu.Variable(-1, name="position")
        number = cu.let(step * cores.columns + cores.thread, "number")

        def from_list() -> None:
            size = a.listed_size
            found = cu.let(self._block.value * size + cu.mod(number, size))
            position.value = cu.select(found < self._side.length, found, -1)
            self._load_block(number + cores.columns)

        def from_band() -> None:
            position.value = self._first + number * a.dilation

        with cu.when(cores.thread < cores.columns, number < self._count):
            cu.branch(self._listed, from_list, from_band)
        return cu.let(position.value)

    @contextlib.contextmanager
    def _describing(self, step: Expr) -> Iterator[None]:
        """Describe a tile's columns, a thread to each. The loads are in flight during the body."""
        thread, position = self._cores.thread, self._position(step)
        takes_part, values = self._side.fetch(Place(position))
        with cu.when(thread < self._cores.columns):
            columns, _ = self._description(step)
            columns[POSITION, thread], columns[HASH, thread] = position, self._hash(position)
            self._copy_label(columns.at(LABEL, thread), position)
        yield
        with cu.when(thread < self._cores.columns):
            columns, extras = self._description(step)
            with cu.when(cu.negate(takes_part)):
                columns[POSITION, thread] = -1
            for field, value in enumerate(values):
                extras[field, thread] = value

    def _copy_label(self, to: Array, position: Expr) -> None:
        def from_segments() -> None:
            label = self._segments.address(self._side.batch, position, fields.LABEL)
            cu.ptx("cp.async.ca.shared.global", to.address(), label, 4, cu.const(4, "uint32"))

        def zero() -> None:
            to[()] = 0

        cu.branch(cu.all_of(position >= 0, self._side.scoring.packed), from_segments, zero)

    def _description(self, step: Expr) -> tuple[Array, Array]:
        place = cu.let(cu.mod(step, DESCRIBED))
        return self._scratch.columns.at(place), self._scratch.extras.at(place)

    def _copy(self, step: Expr) -> None:
        """Start to copy a tile. Columns that are left out become zeros, whatever they hold."""
        with cu.when(step * self._cores.columns < self._count):
            columns, _ = self._description(step)
            pairs = [(stages.at(cu.mod(step, COPIED)), rows) for stages, rows in self._sources]
            self._cores.copy(self._cores.columns, lambda n: Place(columns[POSITION, n]), *pairs)


def _finish_copies() -> None:
    cu.ptx("cp.async.wait_all")
    cu.barrier()
