"""Which tiles of columns a block visits, and which of their elements count.

Columns are numbered. A window's numbers step through one residue class, and a layout's through its
listed blocks laid end to end, so small blocks still make full tiles.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from longattn._spec.signatures.attention import LABEL
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.ir import bisect
from longattn.compiler.isa.warp_cores import WARPS, Cores, Rows
from longattn.compiler.kernels.tiled.cuda.own_rows import ROW_FIELDS, OwnRows, Side
from longattn.compiler.kernels.tiled.lines import listed_blocks
from longattn.compiler.scoring import Dropout

#: Columns are described two tiles ahead of the arithmetic, and copied one ahead.
DESCRIBED, COPIED = 3, 2


@dataclass(frozen=True)
class Scratch:
    """The walk's shared memory. The arithmetic needs nearly all the registers."""

    rows: Array  # (ROW_FIELDS, rows): what `OwnRows` knows of each.
    summaries: Array  # (WARPS, 8): what some rows of a warp see, what all do, and their label.
    columns: Array  # (DESCRIBED, 3, columns): position, or -1 to leave it out; label; hash.
    extras: Array  # (DESCRIBED, extras, columns)

    @staticmethod
    def shapes(cores: Cores, extras: int) -> list[tuple[tuple[int, ...], str]]:
        return [
            ((ROW_FIELDS, cores.rows), "int32"),
            ((WARPS, 8), "int32"),
            ((DESCRIBED, 3, cores.columns), "int32"),
            ((DESCRIBED, extras, cores.columns), "float32"),
        ]


@dataclass(frozen=True)
class Visit:
    """One tile of columns, ready in shared memory."""

    rows: OwnRows
    tiles: list[Array]
    columns: Array
    extras: Array
    on_edge: Expr  # Whether any of this warp's elements is hidden.

    def hide(self, arrays: Sequence[Array], value: float) -> None:
        """Overwrite the elements that the pattern hides."""
        cores = self.rows.cores
        with cu.when(self.on_edge), cu.each(cores.thread_columns, cores.thread_rows) as (c, r):
            position, label = (self.columns[field, cores.column(c)] for field in range(2))
            seen = cu.let(self.rows.bounds(r).hold(position, label))
            for array in arrays:
                array[r, c] = cu.select(seen, array[r, c], value)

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
        scratch: Scratch,
        sources: list[tuple[Array, Rows]],
        dropout: Dropout,
    ) -> None:
        """Fetch the first tile. Each source is COPIED tiles and the rows that fill them.

        After this, all copies that the block has started are complete.
        """
        self._rows, self._cores, self._side, self._scratch = rows, rows.cores, side, scratch
        a = self._a = side.scoring.a
        self._sources, self._listed = sources, a.block_size > 0
        self._offset, self._segments, self._pointers, self._indices, self._hash = (
            (a.q_offset, a.key_segments, a.pointers, a.indices, dropout.key)
            if side.are_keys
            else (
                -a.q_offset,
                a.query_segments,
                a.transposed_pointers,
                a.transposed_indices,
                dropout.query,
            )
        )
        # A window's first position, or the index of a layout's first block.
        self._first, self._count = cu.Variable(0, name="first"), cu.Variable(0, name="count")
        self._block = cu.Variable(0, name="block")
        with cu.when(rows.lowest <= rows.highest):
            cu.branch(self._listed, self._find_blocks, self._find_band)
        with cu.loop(0, DESCRIBED - 1, unroll=1) as step, self._describing(step):
            pass
        cu.barrier()
        self._copy(0)
        _finish_copies()

    @contextlib.contextmanager
    def visits(self) -> Iterator[Visit]:
        """`with walk.visits() as visit`: the body runs for each tile that this warp may see."""
        with cu.loop(0, cu.ceil_div(self._count.value, self._cores.columns), unroll=1) as step:
            self._copy(step + 1)
            with self._describing(step + 2):
                columns, extras = self._description(step)
                some, hidden = self._rows.classify(columns)
                with cu.when(some):
                    tiles = [stages.at(cu.mod(step, COPIED)) for stages, _ in self._sources]
                    yield Visit(self._rows, tiles, columns, extras, hidden)
            _finish_copies()

    def _find_band(self) -> None:
        rows, dilation = self._rows, self._a.dilation
        first = cu.let(rows.lowest + (rows.origin + self._offset - rows.lowest) % dilation)
        self._first.value = first
        with cu.when(first <= rows.highest):
            self._count.value = cu.div(rows.highest - first, dilation) + 1

    def _find_blocks(self) -> None:
        """Take the line's list, less the blocks outside the rows' bounds."""
        rows, size, first, end = self._rows, self._a.block_size, self._first, cu.Variable(0)
        line = self._side.head, rows.origin, rows.side.length, size
        first.value, end.value = listed_blocks(self._pointers, *line)
        with cu.when(rows.lowest >= size):
            first.value = self._search(first.value, end.value, cu.div(rows.lowest, size))
        with cu.when(rows.highest < self._side.length - 1):
            end.value = self._search(first.value, end.value, cu.div(rows.highest, size) + 1)
        self._count.value = cu.minimum((end.value - first.value) * size, self._side.length)
        self._load_block(self._cores.thread)

    def _search(self, first: Expr, end: Expr, block: Expr) -> Expr:
        """Return the first index in a range whose block is at least `block`."""
        return bisect(first, end, lambda entry: self._indices[entry] < block)

    def _load_block(self, number: Expr) -> None:
        with cu.when(number < self._count.value):
            index = self._first.value + cu.div(number, self._a.block_size)
            self._block.value = self._indices[index]

    def _position(self, step: Expr) -> Expr:
        """Return the position of this thread's column in a tile, or -1. Steps come in order."""
        cores, a, position = self._cores, self._a, cu.Variable(-1, name="position")
        number = cu.let(step * cores.columns + cores.thread, "number")

        def from_list() -> None:
            size = a.block_size
            found = cu.let(self._block.value * size + cu.mod(number, size))
            position.value = cu.select(found < self._side.length, found, -1)
            self._load_block(number + cores.columns)

        def from_band() -> None:
            position.value = self._first.value + number * a.dilation

        with cu.when(cu.all_of(cores.thread < cores.columns, number < self._count.value)):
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
            label = self._segments.address(self._side.batch, position, LABEL)
            cu.ptx("cp.async.ca.shared.global", to.address(), label, 4, cu.const(4, "uint32"))

        def zero() -> None:
            to[()] = 0

        cu.branch(cu.all_of(position >= 0, self._side.scoring.packed), from_segments, zero)

    def _description(self, step: Expr) -> tuple[Array, Array]:
        place = cu.let(cu.mod(step, DESCRIBED))
        return self._scratch.columns.at(place), self._scratch.extras.at(place)

    def _copy(self, step: Expr) -> None:
        """Start to copy a tile. Columns that are left out become zeros, whatever they hold."""
        with cu.when(step * self._cores.columns < self._count.value):
            columns, _ = self._description(step)
            pairs = [(stages.at(cu.mod(step, COPIED)), rows) for stages, rows in self._sources]
            self._cores.copy(self._cores.columns, lambda column: columns[0, column], *pairs)


def _finish_copies() -> None:
    cu.ptx("cp.async.wait_all")
    cu.barrier()
