"""The traversal of tiled attention: which queries form a block, and which keys it visits.

A task takes a block of queries. It copies the keys and values that the block reaches into
scratch, a chunk at a time, and every tile of the block then works on its part of that chunk.
The copy converts to float32, drops padded keys and hides all strides from the arithmetic.

With dilation d, queries that are d apart see keys that are d apart. Blocks therefore hold every
d-th query, and keys are numbered within their residue class, where the window has no gaps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn.compiler.cpu.program import (
    Array,
    Expr,
    Variable,
    Workspace,
    branch,
    index,
    let,
    loop,
    steps,
    when,
)
from longattn.compiler.kernels.attention import END, FIRST, LABEL, PITCH, Attention, Dropout, append

_NOWHERE = 2**31 - 1


@dataclass(frozen=True)
class Shape:
    """The tunable sizes. None of them but `chunk` changes the bits of the forward pass."""

    vectors: int  # Per tile of queries, which holds one query per lane.
    rows: int  # Keys, or columns of a head, per register tile.
    chunk: int  # Keys in scratch at a time.
    block: int  # The most queries per task.


class Lines:
    """Cuts the queries `[begin, end)` of a head into lines: residue classes, or layout rows."""

    def __init__(
        self, problem: Attention, layout_size: Expr, dilation: Expr, begin: Expr, end: Expr
    ) -> None:
        self._listed, self._size = problem.listed, let(T.max(layout_size, 1))
        self._begin, self._end, self.dilation = begin, end, dilation
        rows = steps(end, self._size) - T.truncdiv(begin, self._size)
        self.count = let(T.Select(self._listed, rows, T.min(dilation, end - begin)))
        longest = T.Select(
            self._listed, T.min(self._size, end - begin), steps(end - begin, dilation)
        )
        self.longest = let(longest)

    def line(self, number: Expr) -> tuple[Expr, Expr]:
        """Return a line's first query, and how many it has."""
        row = let((T.truncdiv(self._begin, self._size) + number) * self._size)
        first = let(T.Select(self._listed, T.max(row, self._begin), self._begin + number))
        end = T.Select(self._listed, T.min(row + self._size, self._end), self._end)
        return first, let(steps(end - first, self.dilation))


class Block:
    """Up to `shape.block` neighbours on a line, and the keys `[low, high)` that they may see."""

    def __init__(
        self,
        problem: Attention,
        shape: Shape,
        space: Workspace,
        head: tuple[Expr, Expr],
        queries: tuple[Expr, Expr, Expr],
        keys: tuple[Expr, Expr],
    ) -> None:
        """Take (batch, head), the queries' (first, count, dilation) and the keys' (begin, end)."""
        self.problem, self.shape, self.v = problem, shape, problem.v
        self.batch, self.head = head
        self.first, self.count, self.dilation = queries
        self.key_head = let(T.truncdiv(self.head, problem.group))
        self.width = shape.vectors * self.v.lanes
        self.most_tiles = -(-shape.block // self.width)
        self.tiles = let(steps(self.count, self.width))
        self.dropout = Dropout(problem, self.batch, self.head)

        # The block's query m faces key number `centre + m`.
        self.centre = let(T.floordiv(self.first + problem.q_offset, self.dilation))
        self.residue = let(self.first + problem.q_offset - self.centre * self.dilation)
        self._labels = space.array((self.most_tiles, self.width), "int32")
        self._ranges = space.array((self.most_tiles, 2), "int64")
        low, high = Variable(_NOWHERE), Variable(0)
        with loop(self.tiles) as tile:
            self._find_range(tile, *keys)
            with when(self._ranges[tile, 0] < self._ranges[tile, 1]):
                low.set(T.min(low.get(), self._ranges[tile, 0]))
                high.set(T.max(high.get(), self._ranges[tile, 1]))
        self.low, self.high = let(low.get()), let(high.get())

    def query(self, m: Expr) -> Expr:
        """Return the position of the block's query m."""
        return self.first + m * self.dilation

    def row(self, tile: Expr, lane: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the batch, the head and the position of one of a tile's queries."""
        return self.batch, self.head, let(self.query(tile * self.width + lane))

    def key(self, number: Expr) -> Expr:
        """Return the position of a key, given its number in the residue class."""
        return self.residue + index(number) * self.dilation

    def live(self, tile: Expr) -> Expr:
        """Return how many of a tile's lanes hold a query."""
        return let(T.min(self.count - tile * self.width, self.width))

    def reach(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the numbers of the keys that a tile may see."""
        return let(self._ranges[tile, 0]), let(self._ranges[tile, 1])

    def labels(self, tile: Expr) -> Array:
        """Return the documents of a tile's queries."""
        return self._labels.at(tile)

    def _find_range(self, tile: Expr, begin: Expr, end: Expr) -> None:
        problem, start, live = self.problem, let(tile * self.width), self.live(tile)
        first, last = Variable(begin), Variable(end)
        with when(problem.packed):
            first.set(_NOWHERE)
            last.set(0)
            with loop(live) as lane:
                segment = problem.query_segments.at(self.batch, self.query(start + lane))
                self._labels[tile, lane] = segment[LABEL]
                with when(segment[FIRST] < segment[END]):
                    first.set(T.min(first.get(), T.max(index(segment[FIRST]), begin)))
                    last.set(T.max(last.get(), T.min(index(segment[END]), end)))
        low, high = (steps(at.get() - self.residue, self.dilation) for at in (first, last))
        self._ranges[tile, 0] = T.max(low, self.centre + start - problem.left)
        self._ranges[tile, 1] = T.min(high, self.centre + start + live + problem.right)


class Chunk:
    """Some of a block's keys and values in scratch, in ascending order."""

    def __init__(self, block: Block, space: Workspace, layout_size: Expr) -> None:
        self.block, self._layout_size = block, layout_size
        self.capacity = block.shape.chunk + max(block.shape.rows, block.v.lanes)
        self.keys, self.values = (space.array((self.capacity, PITCH)) for _ in range(2))
        self.numbers, self.labels, self.hashes = (
            space.array((self.capacity,), "int32") for _ in range(3)
        )
        self._count = Variable(0)

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over the block's chunks, with each in scratch. There is one at least, if empty.

        No later chunk has a key numbered below `following`, which is huge after the last one.
        """
        block, problem = self.block, self.block.problem
        cursor, entry, last_entry = Variable(block.low), Variable(0), Variable(0)
        with when(problem.listed):
            rows = let(steps(problem.queries, self._layout_size))
            shared = problem.pointers.shape[0] == rows + 1
            head = T.Select(shared, index(0), block.head)
            row = let(head * rows + T.truncdiv(block.first, self._layout_size))
            entry.set(problem.pointers[row])
            last_entry.set(problem.pointers[row + 1])
        with T.While(cursor.get() <= _NOWHERE):
            self._count.set(0)
            branch(
                problem.listed,
                lambda: self._take_listed(cursor, entry, last_entry),
                lambda: self._take_band(cursor),
            )
            with when(cursor.get() >= block.high):
                cursor.set(_NOWHERE + 1)
            self.count, self.following = let(self._count.get()), let(cursor.get())
            self._load()
            yield

    def between(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Return the rows of the keys numbered `[low, high)`."""
        first, last = Variable(0), Variable(self.count)
        with when(index(self.numbers[0]) < low):
            first.set(self.rank(low))
        with when(high <= index(self.numbers[T.max(self.count - 1, 0)])):
            last.set(self.rank(high))
        return let(first.get()), let(last.get())

    def rank(self, number: Expr) -> Expr:
        """Return how many of the chunk's keys have a smaller number."""
        v = self.block.v
        limit = let(v.splat(T.min(T.max(number, 0), _NOWHERE), "int32"))
        below = Variable(v.splat(0, "int32"), v.of("int32"))
        with loop(steps(self.count, v.lanes)) as step:
            smaller = v.load(self.numbers, step * v.lanes) < limit
            below.set(below.get() + T.Select(smaller, v.splat(1, "int32"), v.splat(0, "int32")))
        return let(index(v.sum(below.get())))

    def _take_band(self, cursor: Variable) -> None:
        # Chunks end on multiples of their size, so no result depends on how blocks are cut.
        size = self.block.shape.chunk
        stop = let(T.min((T.truncdiv(cursor.get(), size) + 1) * size, self.block.high))
        self._take(let(cursor.get()), stop)
        cursor.set(stop)

    def _take_listed(self, cursor: Variable, entry: Variable, last_entry: Variable) -> None:
        block, room = self.block, self.block.shape.chunk - self._count.get()
        with T.While(tirx.all(entry.get() < last_entry.get(), room > 0)):
            begin = let(index(block.problem.indices[entry.get()]) * self._layout_size)
            start = let(T.max(begin, cursor.get()))
            end = let(T.min(begin + self._layout_size, block.high))
            stop = let(T.min(end, start + room))
            self._take(start, stop)
            cursor.set(T.max(start, stop))
            entry.set(entry.get() + index(stop == end))
        upcoming = index(block.problem.indices[entry.get()]) * self._layout_size
        upcoming = T.if_then_else(entry.get() < last_entry.get(), upcoming, block.high)
        cursor.set(T.max(cursor.get(), let(upcoming)))

    def _take(self, start: Expr, stop: Expr) -> None:
        block = self.block
        with loop(start, stop) as number:
            real = block.problem.is_real(block.batch, block.key(number))
            append(self.numbers, self._count, number, real)

    def _load(self) -> None:
        block, problem, v = self.block, self.block.problem, self.block.v
        v.store(self.numbers, self.count, v.splat(_NOWHERE, "int32"))
        for scratch, tensor in ((self.keys, problem.key), (self.values, problem.value)):
            rows, size = tensor.at(block.batch, block.key_head), tensor.shape[3]
            with loop(self.count) as t:
                v.read_row(scratch.at(t), rows.at(block.key(self.numbers[t])))
                if v.lanes % block.shape.rows:
                    self._clear_spare_columns(scratch.at(t), size)
            # Register tiles run past the last key. Stale bits there could be slow subnormals.
            with loop(self.count, self.count + block.shape.rows) as t:
                v.fill_row(scratch.at(t), size)
        with when(problem.packed), loop(self.count) as t:
            self.labels[t] = problem.key_segments[block.batch, block.key(self.numbers[t]), LABEL]
        with when(problem.dropping), loop(steps(self.count, v.lanes)) as step:
            numbers = v.load(self.numbers, step * v.lanes)
            keys = v.splat(block.residue, "int32") + numbers * v.splat(block.dilation, "int32")
            v.store(self.hashes, step * v.lanes, block.dropout.columns(keys))

    def _clear_spare_columns(self, row: Array, size: Expr) -> None:
        v = self.block.v
        for column in range(0, self.block.shape.rows - 1, v.lanes):
            v.store(row, steps(size, v.lanes) * v.lanes + column, v.splat(0))
