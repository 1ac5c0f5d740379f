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
from longattn.compiler.scoring import NOWHERE


class Chunk:
    """Some keys and values, with their positions in ascending order."""

    def __init__(self, stretch: Stretch, whole: bool) -> None:
        """If `whole`, a key's place in its chunk of a band does not depend on the stretch."""
        self._whole = whole
        self.stretch, self._size, space = stretch, stretch.tiling.chunk, stretch.space
        self._scoring, self._cores = stretch.tiling.scoring, stretch.tiling.cores
        self.capacity = self._size + max(self._cores.height, self._cores.v.lanes)
        self.keys, self.values = (self._cores.rows(space, self.capacity) for _ in range(2))
        self.positions, self.labels, self.cells = (
            space.array((self.capacity,), "int32") for _ in range(3)
        )
        self.hashes = space.array((self.capacity,), "uint32")
        self._ends = stretch.row(0, 0)[2], stretch.row(0, stretch.count - 1)[2]
        self._residue = let((self._ends[0] + self._scoring.a.q_offset) % stretch.dilation)
        self._count, self._listed = Variable(0), ir.given(self._scoring.a.lists)
        self.has_gaps = ir.all_of(self._scoring.boxed, ir.negate(self._listed))

    def position(self, number: Expr) -> Expr:
        return self._residue + number * self.stretch.dilation

    @contextmanager
    def each(self, low: Expr, high: Expr) -> Iterator[None]:
        """Loop over the chunks from one key to another, in scratch. There is one, if empty.

        No later chunk has a key numbered below `following`, which is huge after the last one.
        """
        stretch, a = self.stretch, self._scoring.a
        self.end = let(steps(high + 1 - self._residue, stretch.dilation))
        cursor = Variable(steps(low - self._residue, stretch.dilation))
        self._wanted = Variable(0)  # The cursor, before it was last aligned.
        self._align(cursor)
        self._entry, self._last_entry = entry, last_entry = Variable(0), Variable(0)
        with when(self._listed):
            own = self._scoring.of_head(a.lists, stretch.batch, stretch.head)
            first, last = (let(index(own[stretch.share.line.number, side])) for side in range(2))
            begin, end = let(ir.div(low, a.listed_size)), let(steps(self.end, a.listed_size))
            entry.value = ir.bisect(first, last, lambda n: a.indices[n] < begin)
            last_entry.value = ir.bisect(let(entry.value), last, lambda n: a.indices[n] < end)
        with ir.repeat_while(cursor.value <= NOWHERE):
            self._count.value, wanted = 0, let(self._wanted.value)
            ir.branch(
                self._listed,
                lambda: self._take_listed(cursor, entry, last_entry),
                lambda: self._take_band(cursor),
            )
            with when(self.has_gaps, cursor.value < self.end):
                cursor.value, _ = stretch.seen_among((0, stretch.tiles), let(cursor.value), high)
                self._align(cursor)
            with when(cursor.value >= self.end):
                cursor.value = NOWHERE + 1
            self.count, self.following = let(self._count.value), let(cursor.value)
            self._load()
            if self._whole:
                self._clear_values_before(wanted)
            yield

    @contextmanager
    def upcoming(self, n: Expr) -> Iterator[Expr]:
        """Guess the position of the next chunk's key `n`, if it has one."""
        a, number, entry = self._scoring.a, Variable(self.following + n), self._entry.value + n
        with when(ir.equal(a.listed_size, 1), entry < self._last_entry.value):
            number.value = a.indices[entry]
        with when(number.value < self.end):
            yield let(self.position(number.value))

    def first_from(self, position: Expr) -> Expr:
        """Return where a piece starts whose tile sees no key before a position."""
        return let(self.rank(position) & -self._cores.depth)

    def rank(self, position: Expr) -> Expr:
        """Return how many of the chunk's keys lie before a position from 0 to NOWHERE."""
        v, positions, rank = self._cores.v, self.positions, Variable(0)

        def count() -> None:
            limit = let(v.splat(position, "int32"))
            below = Variable(0, v.of("int32"))
            with v.each(self.count) as t:
                below.value += ir.select(v.load(positions, t) < limit, 1, 0)
            rank.value = v.sum(below.value)

        with when((first := let(index(positions[0]))) < position):
            last = let(index(positions[self.count - 1]))
            rank.value = ir.select(last < position, self.count, position - first)
            with when(position <= last, last - first != self.count - 1):  # Has holes.
                count()
        return let(rank.value)

    def _align(self, cursor: Variable) -> None:
        with when(self._whole, ir.negate(self._listed), cursor.value < self.end):
            self._wanted.value = cursor.value
            cursor.value -= ir.mod(cursor.value, self._size)

    def _clear_values_before(self, number: Expr) -> None:
        """They are here only to align the rest. A weight of zero would not hide a NaN."""
        with when(self.count > 0):
            count = self.rank(let(self.position(number)))
            self._cores.clear_rows(self.values, 0, count, self._scoring.a.value.shape[3])

    def _take_band(self, cursor: Variable) -> None:
        # Chunks end on multiples of their size, so no result depends on how stretches are cut.
        stop = let(minimum((ir.div(cursor.value, self._size) + 1) * self._size, self.end))
        self._take(let(cursor.value), stop)
        cursor.value = stop

    def _take_listed(self, cursor: Variable, entry: Variable, last_entry: Variable) -> None:
        a, room, upcoming = self._scoring.a, self._size - self._count.value, Variable(self.end)

        def take_keys() -> None:  # No step waits for the one before, as it does with blocks.
            stop = let(minimum(entry.value + room, last_entry.value))
            with loop(let(entry.value), stop) as n:
                self._take_key(let(maximum(minimum(index(a.indices[n]), self.end - 1), 0)))
            entry.value = stop

        def take_block() -> None:
            begin = let(index(a.indices[entry.value]) * a.listed_size)
            start = let(maximum(begin, cursor.value))
            end = let(minimum(begin + a.listed_size, self.end))
            stop = let(minimum(end, start + room))
            self._take(start, stop)
            cursor.value = maximum(start, stop)
            entry.value += index(stop >= end)

        with ir.repeat_while(ir.all_of(entry.value < last_entry.value, room > 0)):
            ir.branch(ir.equal(a.listed_size, 1), take_keys, take_block)
        with when(entry.value < last_entry.value):
            upcoming.value = index(a.indices[entry.value]) * a.listed_size
        cursor.value = maximum(cursor.value, upcoming.value)

    def _take(self, start: Expr, stop: Expr) -> None:
        with loop(start, stop) as number:
            self._take_key(let(self.position(number)))

    def _take_key(self, key: Expr) -> None:
        scoring, stretch = self._scoring, self.stretch
        wanted = Variable(scoring.is_real(stretch.batch, key))
        # Its document may have no query here.
        with when(scoring.segmented, not self._whole):
            segment = scoring.a.key_segments.at(stretch.batch, key)
            first, last = self._ends
            wanted.value &= index(segment[FIRST] <= last) & index(segment[END] > first)
        append(self.positions, self._count, key, wanted.value)

    def _load(self) -> None:
        scoring, stretch, v = self._scoring, self.stretch, self._cores.v
        v.store(self.positions, self.count, v.splat(NOWHERE, "int32"))
        tensors = scoring.key_rows(stretch.batch, stretch.key_head)
        for scratch, rows in zip((self.keys, self.values), tensors, strict=True):
            with loop(self.count) as t:
                self._cores.load_row(scratch.at(t), rows.at(self.positions[t]))
            end = self.count + self._cores.height
            self._cores.clear_rows(scratch, self.count, end, rows.shape[1])
        v.fill_row(self.labels, self.count)
        with when(scoring.segmented), loop(self.count) as t:
            self.labels[t] = scoring.a.key_segments[stretch.batch, self.positions[t], LABEL]
        with when(scoring.celled), loop(self.count) as t:
            self.cells[t] = scoring.cells(stretch.head)[self.positions[t]]
        with when(scoring.dropping), v.each(self.count) as t:
            v.store(self.hashes, t, stretch.dropout.key(v.load(self.positions, t)))
