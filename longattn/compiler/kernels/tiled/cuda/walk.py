"""Which tiles of columns a block visits, and which of their elements count.

Columns are numbered. A window's numbers step through one residue class, and a layout's through its
listed blocks laid end to end, so small blocks still make full tiles.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from longattn._spec.signatures import attention as fields
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Array, Expr
from longattn.compiler.ir import bisect, given
from longattn.compiler.isa.warp_cores import Cores, Place, Rows
from longattn.compiler.kernels.tiled.cuda.elements import MODERATE
from longattn.compiler.kernels.tiled.cuda.own_rows import COUNT, HASHED, START, OwnRows, Side
from longattn.compiler.kernels.tiled.cuda.visit import COLUMN_FIELDS, HASH, LABEL, POSITION, Visit
from longattn.compiler.scoring import token_hash

#: Warp 0's bits of a tile's verdict. Those of the others follow.
_VISITED, _ON_EDGE, _IMMODERATE = 1, 1 << 8, 1 << 16
_Shape = tuple[Sequence[int], str]


@dataclass(frozen=True)
class Scratch:
    """The walk's shared memory. The arithmetic needs nearly all the registers.

    A ring holds the descriptions of the `stages` tiles that are being copied or used, and of
    `batch` more, which as many warps make at once.
    """

    stages: int
    batch: int
    tables: list[Array]  # For `OwnRows`.
    columns: Array  # (ring, COLUMN_FIELDS, columns)
    extras: Array  # (ring, extras, columns)
    verdicts: Array  # (ring,)

    @classmethod
    def allocate(
        cls, cores: Cores, tiles: Sequence[_Shape], stages: int, extras: int, resident: int
    ) -> tuple[list[Array], "Scratch"]:
        """Allocate some tiles, and the longest ring that they leave room for."""
        limit = cores.shared_bytes(resident)
        # A place in a ring is quicker to find if its length is a power of two.
        for ring in (2 * cores.warps, stages + 4, stages + 2, stages + 1):
            batch = next(x for x in (8, 4, 2, 1) if x <= min(cores.warps, ring - stages))
            shapes = [
                *tiles,
                *((shape, "int32") for shape in OwnRows.shapes(cores)),
                ((ring, COLUMN_FIELDS, cores.columns), "int32"),
                ((ring, extras, cores.columns), "float32"),
                ((ring,), "int32"),
            ]
            if cu.shared_starts(*shapes)[-1] <= limit:
                break
        arrays = cu.dynamic_shared(*shapes, limit=limit, align=cores.alignment)
        *tables, columns, values, verdicts = arrays[len(tiles) :]
        return arrays[: len(tiles)], cls(stages, batch, tables, columns, values, verdicts)

    def description(self, step: Expr) -> tuple[Array, Array, Array]:
        place = cu.let(_turn(step, self.verdicts.shape[0]))
        return self.columns.at(place), self.extras.at(place), self.verdicts.at(place)


class Walk:
    """Brings one head's columns into shared memory, a tile at a time, ahead of the arithmetic."""

    def __init__(
        self, rows: OwnRows, side: Side, scratch: Scratch, sources: list[tuple[Array, Rows]]
    ) -> None:
        """Fetch the first tile. Each source is the stages of a tile and the rows that fill them.

        After this, the copies that the block had started before are complete too.
        """
        self._rows, self._cores, self._side, self._scratch = rows, rows.cores, side, scratch
        a = self._a = side.scoring.a
        self._sources, self._listed = sources, given(a.lists)
        self._offset, self._segments, hashed = (
            (a.q_offset, a.key_segments, rows.dropout.keys)
            if side.are_keys
            else (-a.q_offset, a.query_segments, rows.dropout.queries)
        )
        with cu.when(self._cores.warp == 0):
            self._find_columns(hashed)
        cu.barrier()
        self._first, self._count = rows.common[START], rows.common[COUNT]
        self._steps = cu.let(cu.ceil_div(self._count, self._cores.columns), "steps")
        with cu.loop(0, scratch.stages, scratch.batch, unroll=1) as step:
            self._describe_batch(step)
        cu.barrier()
        for step in range(scratch.stages - 1):
            self._copy(step)
        self._await_tile()
        cu.barrier()

    @contextlib.contextmanager
    def visits(self) -> Iterator[tuple[Visit, Callable[[], None]]]:
        """The body runs for each tile that this warp may see.

        It gets a function to call while its first products run, and leaves its last ones running.
        Where they do run on, the walk's own work hides behind them.
        """
        scratch, cores = self._scratch, self._cores
        upcoming = cu.Variable(self._verdict(0))
        with cu.loop(0, self._steps, unroll=1) as step:
            verdict = cu.let(upcoming.value if cores.runs_on else self._verdict(step), "verdict")

            def fetch() -> None:
                self._copy(step + (scratch.stages - 1))

            def receive() -> None:
                upcoming.value = self._verdict(step + 1)
                self._await_tile()

            if not cores.runs_on:
                fetch()
            with cu.when(_turn(step + scratch.stages, scratch.batch) == 0):
                self._describe_batch(step + scratch.stages)
            with cu.when(verdict & _VISITED != 0):
                tiles = [stages.at(_turn(step, scratch.stages)) for stages, _ in self._sources]
                flags = verdict & _ON_EDGE != 0, verdict & _IMMODERATE != 0
                known = *scratch.description(step)[:2], *flags
                yield Visit(self._rows, tiles, *known), fetch
                if cores.runs_on:
                    receive()
                    cores.wait()
            if cores.runs_on:
                with cu.when(verdict & _VISITED == 0):
                    fetch()
                    receive()
            else:
                self._await_tile()
            cu.barrier()

    def _verdict(self, step: Expr) -> Expr:
        return self._scratch.description(step)[2][()] >> self._cores.warp

    def _find_columns(self, hashed: Expr) -> None:
        """Note a window's first position or the index of a layout's first block, and the count."""
        first, count = cu.Variable(0, name="first"), cu.Variable(0, name="count")
        lowest, highest = self._rows.reach()
        with cu.when(lowest <= highest):
            cu.branch(
                self._listed,
                lambda: self._find_blocks(lowest, highest, first, count),
                lambda: self._find_band(lowest, highest, first, count),
            )
        with cu.when(self._cores.thread == 0):
            common = self._rows.common
            common[START], common[COUNT], common[HASHED] = first.value, count.value, hashed

    def _find_band(
        self, lowest: Expr, highest: Expr, first: cu.Variable, count: cu.Variable
    ) -> None:
        dilation, first.value = self._a.dilation, lowest
        with cu.when(dilation > 1):
            first.value += (self._rows.first + self._offset - lowest) % dilation
        with cu.when(first.value <= highest):
            total = cu.let(cu.div(highest - first.value, dilation) + 1)
            skipped, count.value = self._split(total, self._cores.columns)
            first.value += skipped * dilation

    def _find_blocks(
        self, lowest: Expr, highest: Expr, first: cu.Variable, count: cu.Variable
    ) -> None:
        """Take the line's list, less the blocks outside the rows' bounds."""
        side, size, line = self._side, self._a.listed_size, self._rows.line
        own = side.scoring.of_head(self._a.lists, side.batch, side.head).at(line)
        first.value, end = own[0], cu.Variable(own[1])
        with cu.when(lowest >= size):
            first.value = self._search(first.value, end.value, cu.div(lowest, size))
        with cu.when(highest < side.length - 1):
            end.value = self._search(first.value, end.value, cu.div(highest, size) + 1)
        skipped, blocks = self._split(cu.let(end.value - first.value), 1)
        first.value += skipped
        count.value = cu.minimum(blocks * size, side.length)

    def _split(self, count: Expr, unit: int) -> tuple[Expr, Expr]:
        """Return how many of `count` the earlier splits take, in whole units, and this one."""
        skipped, own = cu.Variable(0), cu.Variable(count)
        with cu.when(self._rows.splits > 1):
            each = cu.let(cu.ceil_div(cu.ceil_div(count, unit), self._rows.splits) * unit)
            skipped.value = cu.minimum(self._rows.split * each, count)
            own.value = cu.minimum(count - skipped.value, each)
        return cu.let(skipped.value), cu.let(own.value)

    def _search(self, first: Expr, end: Expr, block: Expr) -> Expr:
        """Return the first index in a range whose block is at least `block`."""
        return bisect(first, end, lambda entry: self._a.indices[entry] < block)

    def _positions(self, numbers: list[Expr]) -> list[Expr]:
        """Return the position of each column, or -1."""
        a, count, first = self._a, cu.let(self._count), cu.let(self._first)
        positions = [cu.Variable(cu.select(n < count, first + n * a.dilation, -1)) for n in numbers]
        with cu.when(self._listed):
            for number, position in zip(numbers, positions, strict=True):
                with cu.when(number < count):
                    entry, within = cu.unravel(number, a.listed_size)
                    found = cu.let(a.indices[first + entry] * a.listed_size + within)
                    position.value = cu.select(found < self._side.length, found, -1)
        return [cu.let(position.value) for position in positions]

    def _describe_batch(self, first: Expr) -> None:
        step = cu.let(first + self._cores.warp, "described")
        with cu.when(self._cores.warp < self._scratch.batch, step < self._steps):
            self._describe(step)

    def _describe(self, step: Expr) -> None:
        """Have one warp note a tile's columns, and what each warp is to do with them."""
        cores, side = self._cores, self._side
        columns, extras, verdicts = self._scratch.description(step)
        firsts = range(0, cores.columns, WARP)
        own = [cu.let(cu.minimum(first + cores.lane, cores.columns - 1)) for first in firsts]
        positions = self._positions([cu.let(step * cores.columns + column) for column in own])
        labels, large = self._labels(positions), []
        for n, (takes_part, values) in enumerate(side.fetch_all(positions)):
            positions[n] = cu.let(cu.select(takes_part, positions[n], -1))
            large.append(cu.all_of(takes_part, side.score_size(values) > MODERATE))
            with cu.when(firsts[n] + cores.lane < cores.columns):
                columns[POSITION, own[n]], columns[LABEL, own[n]] = positions[n], labels[n]
                with cu.when(side.scoring.dropping):
                    columns[HASH, own[n]] = token_hash(self._rows.common[HASHED], positions[n])
                for field, value in enumerate(values):
                    extras[field, own[n]] = value
        some, hidden = (
            cu.cast(cu.ballot(x), "int32") & 255 for x in self._rows.classify(positions, labels)
        )
        immoderate = cu.select(cu.warp_any(cu.any_of(*large)), 255, 0)
        with cu.when(cores.lane == 0):
            verdicts[()] = some * _VISITED + hidden * _ON_EDGE + immoderate * _IMMODERATE

    def _labels(self, positions: list[Expr]) -> list[Expr]:
        labels = cu.registers((len(positions),), "int32", 0, "labels")
        with cu.when(self._side.scoring.segmented):  # One branch, so that the rest is skipped.
            for n, position in enumerate(positions):
                with cu.when(position >= 0):
                    labels[n] = self._segments[self._side.batch, position, fields.LABEL]
        return [labels[n] for n in range(len(positions))]

    def _copy(self, step: Expr) -> None:
        """Start to copy a tile. Columns that are left out become zeros, whatever they hold."""
        with cu.when(step < self._steps):
            columns, stage = self._scratch.description(step)[0], _turn(step, self._scratch.stages)
            pairs = [(stages.at(stage), rows) for stages, rows in self._sources]
            self._cores.copy(self._cores.columns, lambda n: Place(columns[POSITION, n]), *pairs)
        cu.ptx("cp.async.commit_group")

    def _await_tile(self) -> None:
        cu.ptx("cp.async.wait_group", self._scratch.stages - 2)
        self._cores.publish()


def _turn(step: Expr, count: int) -> Expr:
    """`step % count`, which is cheaper with no sign."""
    return cu.cast(cu.mod(cu.cast(step, "uint32"), cu.const(count, "uint32")), "int32")
