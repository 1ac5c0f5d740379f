"""Brings the keys and values that a stretch reaches into scratch, a chunk at a time.

The copy converts to float32, drops the keys that nobody here sees, and hides all strides from the
arithmetic. With dilation d, queries that are d apart see keys that are d apart, so the walk numbers
keys within their residue class, where the window has no gaps.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from longattn._spec.signatures.attention import END, FIRST, LABEL
from longattn.compiler import ir
from longattn.compiler.cpu.program import index
from longattn.compiler.ir import Expr, Variable, let, loop, maximum, minimum, steps, when
from longattn.compiler.kernels.cpu_scoring import append
from longattn.compiler.kernels.tiled.cpu.stretch import Stretch
from longattn.compiler.kernels.tiled.lines import listed_blocks
from longattn.compiler.scoring import NOWHERE


class Chunk:
    """Some keys and values, with their positions in ascending order."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch, self._size, space = stretch, stretch.tiling.chunk, stretch.space
        self._scoring, self._cores = stretch.tiling.scoring, stretch.tiling.cores
        self.capacity = self._size + max(self._cores.height, self._cores.v.lanes)
        self.keys, self.values = (self._cores.rows(space, self.capacity) for _ in range(2))
        self.positions, self.labels = (space.array((self.capacity,), "int32") for _ in range(2))
        self.hashes = space.array((self.capacity,), "uint32")
        # The stretch's query m faces key number `centre + m`.
        faced = let(stretch.first + self._scoring.a.q_offset)
        self.centre = let(faced // stretch.dilation)
        self._residue = let(faced - self.centre * stretch.dilation)
        self.end = let(steps(stretch.high + 1 - self._residue, stretch.dilation))
        self._count = Variable(0)

    def position(self, number: Expr) -> Expr:
        return self._residue + number * self.stretch.dilation

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over the chunks, with each in scratch. There is one at least, if empty.

        No later chunk has a key numbered below `following`, which is huge after the last one.
        """
        stretch, a, listed = self.stretch, self._scoring.a, ir.given(self._scoring.a.pointers)
        cursor = Variable(steps(stretch.low - self._residue, stretch.dilation))
        entry, last_entry = Variable(0), Variable(0)
        with when(listed):
            entry.value, last_entry.value = listed_blocks(
                a.pointers, stretch.head, stretch.first, a.queries, a.block_size
            )
        with ir.repeat_while(cursor.value <= NOWHERE):
            self._count.value = 0
            ir.branch(
                listed,
                lambda: self._take_listed(cursor, entry, last_entry),
                lambda: self._take_band(cursor),
            )
            with when(cursor.value >= self.end):
                cursor.value = NOWHERE + 1
            self.count, self.following = let(self._count.value), let(cursor.value)
            self._load()
            yield

    def rank(self, position: Expr) -> Expr:
        """Return how many of the chunk's keys lie before a position from 0 to NOWHERE."""
        v, positions, rank = self._cores.v, self.positions, Variable(0)

        def count() -> None:
            limit = let(v.splat(position, "int32"))
            below = Variable(0, v.of("int32"))
            with loop(steps(self.count, v.lanes)) as step:
                below.value += ir.select(v.load(positions, step * v.lanes) < limit, 1, 0)
            rank.value = v.sum(below.value)

        with when(index(positions[0]) < position):
            after_all = index(positions[self.count - 1]) < position
            ir.branch(after_all, lambda: rank.set(self.count), count)
        return let(rank.value)

    def _take_band(self, cursor: Variable) -> None:
        # Chunks end on multiples of their size, so no result depends on how stretches are cut.
        stop = let(minimum((ir.div(cursor.value, self._size) + 1) * self._size, self.end))
        self._take(let(cursor.value), stop)
        cursor.value = stop

    def _take_listed(self, cursor: Variable, entry: Variable, last_entry: Variable) -> None:
        a, room, upcoming = self._scoring.a, self._size - self._count.value, Variable(self.end)
        with ir.repeat_while(ir.all_of(entry.value < last_entry.value, room > 0)):
            begin = let(index(a.indices[entry.value]) * a.block_size)
            start = let(maximum(begin, cursor.value))
            end = let(minimum(begin + a.block_size, self.end))
            stop = let(minimum(end, start + room))
            self._take(start, stop)
            cursor.value = maximum(start, stop)
            entry.value += index(ir.equal(stop, end))
        with when(entry.value < last_entry.value):
            upcoming.value = index(a.indices[entry.value]) * a.block_size
        cursor.value = maximum(cursor.value, upcoming.value)

    def _take(self, start: Expr, stop: Expr) -> None:
        scoring, stretch = self._scoring, self.stretch
        with loop(start, stop) as number:
            key = let(self.position(number))
            wanted = Variable(scoring.is_real(stretch.batch, key))
            with when(scoring.packed):  # Its document may have no query here.
                segment = scoring.a.key_segments.at(stretch.batch, key)
                last = stretch.query(stretch.count - 1)
                wanted.value &= index(segment[FIRST] <= last) & index(segment[END] > stretch.first)
            append(self.positions, self._count, key, wanted.value)

    def _load(self) -> None:
        scoring, stretch, v = self._scoring, self.stretch, self._cores.v
        v.store(self.positions, self.count, v.splat(NOWHERE, "int32"))
        tensors = scoring.key_rows(stretch.batch, stretch.key_head)
        for scratch, rows in zip((self.keys, self.values), tensors, strict=True):
            end = self.count + self._cores.height
            self._cores.load_rows(scratch, rows, self.count, lambda t: self.positions[t], end)
        v.fill_row(self.labels, self.count)
        with when(scoring.packed), loop(self.count) as t:
            self.labels[t] = scoring.a.key_segments[stretch.batch, self.positions[t], LABEL]
        with when(scoring.dropping), loop(steps(self.count, v.lanes)) as step:
            positions = v.load(self.positions, step * v.lanes)
            v.store(self.hashes, step * v.lanes, stretch.dropout.key(positions))
