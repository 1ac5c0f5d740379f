"""The two matrix products of tiled attention on CUDA: on tensor cores, and in float32.

A block keeps `rows` tokens in shared memory and visits `columns` others at a time. Each warp owns
whole rows. A thread holds `thread_rows` by `thread_columns` of each tile of scores, and `lanes`
neighbouring threads share their rows. Tiles in shared memory are made of 16-byte grains.
"""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from longattn._spec.signatures import GRAIN_BYTES
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Array, Expr

_THREADS = 128


class Place(NamedTuple):
    """A token, or none if `position` is negative, so many heads after the block's first."""

    position: Expr
    member: Expr = 0


Places = Callable[[Expr], Place]  # Of a tile's rows, or of its columns.
Run = tuple[list[tuple[Expr, Expr]], Place, Expr]  # Of sums: their cells, place and first column.
_Grains = Callable[[Expr, Expr], list[Expr]]  # Of a row, by their number.


@dataclass(frozen=True)
class Rows:
    """A tensor argument, from one head and one column on."""

    array: Array  # (heads, length, size), with rows of whole and aligned grains.
    size: Expr
    stride: Expr  # In bytes. Launch code ensures that it fits 32 bits, so one instruction steps.

    @classmethod
    def of(cls, tensor: Array) -> "Rows":
        """Call this before the launch, and `of_head` in device code."""
        stride = cu.cast(tensor.strides[2] * cu.ITEM_BYTES[tensor.dtype], "uint32")
        return cls(tensor, cu.let(cu.cast(tensor.shape[3], "int32")), cu.let(stride, "stride"))

    def of_head(self, head: Array, first_column: Expr = 0) -> "Rows":
        """`head` holds the rows of one of the tensor's heads."""
        assert head.strides[0].same_as(self.array.strides[2]), "`stride` is the tensor's own."
        array = head.view(first_column, self.array.shape[1:], self.array.strides[1:])
        return Rows(array, self.size - first_column, self.stride)

    def at(self, place: Place, column: Expr = 0) -> Array:
        """Return the bytes of a row, from a column onwards. No token gives the first."""
        position = cu.cast(cu.maximum(place.position, 0), "uint32")
        distance = cu.cast(position, "int64") * cu.cast(self.stride, "int64")
        return self.array.bytes(place.member, 0, column).moved(distance)

    def load_grain(self, place: Place, column: Expr) -> Array:
        """Return a grain's four words, or zeros past the end of the row."""
        words = cu.registers((4,), "uint32", 0, "grain")
        with cu.when(column < self.size):
            for n, word in enumerate(self.at(place, column).words(0).load_vector(0, 4)):
                words[n] = word
        return words


class Cores(ABC):
    """What the kernels need of either kind of arithmetic. `size` is the padded head size."""

    lanes: int
    run: int  # How many of a thread's sums are neighbours in a row.
    together = 1  # So many warps take part in one product, and may not branch apart around it.
    runs_on = False  # Whether a product goes on after the instructions that start it, until `wait`.
    alignment = GRAIN_BYTES  # Of a tile.
    heights: tuple[int, ...]
    column_step: int
    size_step = 32

    def __init__(self, dtype: str, size: int, rows: int, columns: int, thread: Expr) -> None:
        self.dtype, self.size, self.rows, self.columns = dtype, size, rows, columns
        self.thread, self.warps = thread, self.threads_for(size, rows, columns) // WARP
        self.lane = cu.let(thread & (WARP - 1), "lane")
        # Through a shuffle, the compiler learns that all lanes have the same number.
        self.warp = cu.let(cu.shuffle(thread >> 5, 0) & (self.warps - 1), "warp")
        self.warp_rows = rows // self.warps
        self.first_row = cu.let((thread >> 5) * self.warp_rows, "first_row")
        self.thread_rows = self.warp_rows * self.lanes // WARP
        self.thread_columns = columns // self.lanes
        self.grain = GRAIN_BYTES // cu.ITEM_BYTES[dtype]  # In elements.
        # The same grain of eight rows must cover all the banks. A grain of padding does that for
        # free, and where there is no room for it, grains are permuted.
        self._permuted = dtype in cu.PTX_HALVES and size > 128
        self.pitch = size if self._permuted else size + self.grain
        # This many threads move neighbouring grains of one row.
        self.team = math.gcd(size // self.grain, 8)
        self._group, self._member = cu.div(self.lane, self.lanes), cu.mod(self.lane, self.lanes)
        self.leads_rows = self._member == 0  # True in one of the threads that share rows.

    @classmethod
    def threads_for(cls, size: int, rows: int, columns: int) -> int:
        """Return the size of the block for a tile, or refuse the tile."""
        step = cls.column_step
        fits = rows in cls.heights and columns in range(step, _THREADS + 1, step)
        if not fits or size % cls.size_step:
            raise ValueError(
                f"This tile has one of {cls.heights} rows, up to {_THREADS} columns in steps of "
                f"{step}, and a head size in steps of {cls.size_step}, got {rows}, {columns} "
                f"and {size}."
            )
        return _THREADS

    @staticmethod
    def shared_bytes(resident: int) -> int:
        """Return the most shared memory that a block may have."""
        return cu.MAX_SHARED_BYTES

    def wait(self) -> None:  # noqa: B027
        """Finish the products that have been started. Only then may their results be used."""

    def publish(self) -> None:  # noqa: B027
        """After the next barrier, let products read what this thread has put in shared memory."""

    def row(self, r: Expr) -> Expr:
        """The row of the tile that is a thread's `r`th."""
        return self.first_row + r * (WARP // self.lanes) + self._group

    def accumulator(self, width: int) -> Array:
        """Return zeros for a thread's part of `rows` by `width` results."""
        return cu.registers((self.thread_rows, width // self.lanes), "float32", 0, "sums")

    @contextlib.contextmanager
    def runs(self, width: int, size: Expr, places: Places) -> Iterator[Run]:
        """Loop over a thread's runs of sums that exist."""
        with cu.each(self.thread_rows, width // self.lanes // self.run) as (r, n):
            place = Place(*map(cu.let, places(self.row(r))))
            column = cu.let((n * self.lanes + self._member) * self.run)
            with cu.when(place.position >= 0, column < size):
                yield [(r, n * self.run + i) for i in range(self.run)], place, column

    def copy(self, count: int, places: Places, *pairs: tuple[Array, Rows]) -> None:
        """Start to fill each pair's tile from its rows. No token gives zeros."""
        at_once = self.warps * WARP // self.team
        grain = cu.let(cu.mod(self.thread, self.team), "grain")
        own = cu.let(cu.div(self.thread, self.team), "row")
        firsts = range(0, count, at_once)
        spare = count % at_once  # Threads with no row in the last turn look at the last row.
        sources = [places(cu.minimum(x + own, count - 1) if spare else x + own) for x in firsts]
        for first, place in zip(firsts, [Place(*map(cu.let, x)) for x in sources], strict=True):
            with cu.when(first + own < count if first + at_once > count else True):
                for tile, rows in pairs:
                    self._copy_row(tile.moved(first * self.pitch), own, grain, rows, place)

    def _copy_row(self, tile: Array, row: Expr, grain: Expr, rows: Rows, place: Place) -> None:
        source = rows.at(place, grain * self.grain)
        with cu.unrolled(self.size // self.grain // self.team) as i:
            first = i * self.team
            inside = (first + grain) * self.grain < rows.size
            real = place.position > cu.select(inside, -1, 2**31 - 1)  # One comparison a copy.
            count = cu.cast(cu.select(real, GRAIN_BYTES, 0), "uint32")
            to = tile.address(self.offset(row, grain, first))
            origin = source.address(first * GRAIN_BYTES)
            cu.ptx("cp.async.cg.shared.global.L2::128B", to, origin, 16, count)

    def add_stored(self, sums: Array, width: int, out: Rows, places: Places) -> None:
        """Add what `store` would overwrite."""
        with self.runs(width, out.size, places) as (cells, place, column):
            stored = out.at(place, column).words(0)
            words = stored.load_vector(0, 4) if self.dtype == "float32" else [cu.let(stored[0])]
            for cell, value in zip(cells, cu.unpack(words, self.dtype), strict=True):
                sums[cell] += value

    def offset(self, row: Expr, grain: Expr, first: Expr = 0) -> Expr:
        """Where a row's grain `first + grain` lies. The two have no bit in common."""
        if not self._permuted:
            return row * self.pitch + grain * self.grain + first * self.grain
        near = cu.mod(first, 8)
        permuted = near ^ (grain ^ cu.mod(row, 8))
        return row * self.pitch + permuted * self.grain + (first - near) * self.grain

    @abstractmethod
    def column(self, c: Expr) -> Expr:
        """The column of the tile that is a thread's `c`th."""

    @abstractmethod
    def multiplier(self, own: Array, hold: bool) -> Callable[[Array], Array]:
        """Return `visited -> own @ visited.T`. With `hold`, `own` may move to registers now."""

    @abstractmethod
    def multiply_in_place(self, own: Rows, rows: Places, visited: Rows, columns: Places) -> Array:
        """Return `own @ visited.T` from global memory, for a head of any size."""

    @abstractmethod
    def accumulate(self, sums: Array, weights: Array, visited: Array) -> None:
        """`sums += weights @ visited`, for as many columns as `sums` has."""

    @abstractmethod
    def store(self, sums: Array, width: int, own: Array, out: Rows, places: Places) -> None:
        """Write each row that holds a token. This may overwrite the tile `own`."""


class TensorCores(Cores):
    """float16 and bfloat16, with mma.m16n8k16 and float32 sums."""

    lanes, run, heights, column_step = 4, 2, (64, 128), 16

    def column(self, c: Expr) -> Expr:
        return cu.div(c, 2) * 8 + cu.mod(c, 2) + self._member * 2

    def multiplier(self, own: Array, hold: bool) -> Callable[[Array], Array]:
        shape = self.thread_rows // 2, 4  # Of the left operands of one step.
        if hold:
            held = cu.registers((self.size // 16, *shape), "uint32", name="held")
            with cu.unrolled(self.size // 16) as step:
                self._load_own(held.at(step), own, step)

        def multiply(visited: Array) -> Array:
            scores = self.accumulator(self.columns)
            with cu.unrolled(self.size // 16) as step:
                if hold:
                    left = held.at(step)
                else:
                    left = cu.registers(shape, "uint32", name="a")
                    self._load_own(left, own, step)
                self._add_step(scores, left, visited, step, "b")
            return scores

        return multiply

    def multiply_alone(self, own: Array, visited: Array) -> Array:
        """Return `own @ visited.T` with no help from other warps: slowly, and in few registers."""
        scores, left = self.accumulator(self.columns), cu.registers((1, 4), "uint32", name="a")
        with cu.loop(0, self.size // 16, unroll=1) as step:
            self._load_own(left, own, step)
            self._add_step(scores, left, visited, step, "b")
        return scores

    def multiply_in_place(self, own: Rows, rows: Places, visited: Rows, columns: Places) -> Array:
        # A dot product may take a row's elements in any order. A thread's grain serves two steps.
        scores, slabs = self.accumulator(self.columns), self.thread_rows // 2
        with cu.loop(0, own.size, self.lanes * self.grain, unroll=1) as first:
            at = cu.let(first + self._member * self.grain)
            left = cu.registers((2, slabs, 4), "uint32", name="a")
            for r in range(self.thread_rows):
                words = own.load_grain(rows(self.row(r)), at)
                for n in range(4):
                    left[n // 2, r // 2, n % 2 * 2 + r % 2] = words[n]
            with cu.unrolled(self.columns // 16) as n:
                right = cu.registers((2, 4), "uint32", name="b")
                for half in range(2):
                    words = visited.load_grain(columns(n * 16 + half * 8 + self._group), at)
                    for i in range(4):
                        right[i // 2, half * 2 + i % 2] = words[i]
                for step in range(2):
                    self._multiply_add(scores, n, left.at(step), right.at(step))
        return scores

    def accumulate(self, sums: Array, weights: Array, visited: Array) -> None:
        with cu.unrolled(self.columns // 16) as step:
            self._add_step(sums, self._packed(weights, step), visited, step, "transposed b")

    def store(self, sums: Array, width: int, own: Array, out: Rows, places: Places) -> None:
        # A thread has 4 bytes of each grain. Through shared memory, it gets whole grains.
        own = own.moved(self.first_row * self.pitch)
        cu.warp_barrier()
        self._put(sums, width, own)
        cu.warp_barrier()
        at_once = WARP // self.team
        grain = cu.let(cu.mod(self.lane, self.team), "grain")
        with cu.each(self.warp_rows // at_once, width // self.grain // self.team) as (turn, i):
            row = cu.let(turn * at_once + cu.div(self.lane, self.team), "row")
            target = Place(*map(cu.let, places(self.first_row + row)))
            column = cu.let((i * self.team + grain) * self.grain)
            bits = own.words(self.offset(row, grain, i * self.team)).load_vector(0, 4)
            to = out.at(target, column).words(0)
            with cu.when(target.position >= 0, column < out.size):
                to.store_vector(0, bits)

    def _put(self, sums: Array, width: int, tile: Array) -> None:
        """Round a warp's sums into the first rows of a tile."""
        with cu.each(self.thread_rows, width // self.grain) as (r, grain):
            pair = tile.words(self.offset(r * 8 + self._group, 0, grain) + self._member * 2)
            (pair[0],) = cu.pack([sums[r, 2 * grain], sums[r, 2 * grain + 1]], self.dtype)

    def _add_step(self, sums: Array, left: Array, tile: Array, step: Expr, operand: str) -> None:
        """Add the `step`th 16 terms of each sum. They run across a tile, or down if transposed."""
        with cu.unrolled(sums.shape[1] * self.lanes // 16) as n:
            right = cu.registers((4,), "uint32", name="b")
            down, across = (n, step) if operand == "b" else (step, n)
            self._load(right, tile, down, across, operand)
            self._multiply_add(sums, n, left, right)

    def _load_own(self, left: Array, own: Array, step: Expr) -> None:
        with cu.unrolled(self.thread_rows // 2) as slab:
            self._load(left.at(slab), own.moved(self.first_row * self.pitch), slab, step, "a")

    def _packed(self, weights: Array, step: Expr) -> Array:
        """Two neighbouring tiles of results are laid out like one left operand."""
        left = cu.registers((self.thread_rows // 2, 4), "uint32", name="a")
        with cu.each(*left.shape) as (slab, i):
            r, c = 2 * slab + cu.mod(i, 2), 4 * step + cu.div(i, 2) * 2
            (left[slab, i],) = cu.pack([weights[r, c], weights[r, c + 1]], self.dtype)
        return left

    def _load(self, fragment: Array, tile: Array, down: Expr, across: Expr, operand: str) -> None:
        """Load the 16 by 16 square (down, across) of a tile as one kind of mma operand."""
        middle, high = (self.lane >> 3) & 1, self.lane >> 4
        lower, right = (high, middle) if operand == "b" else (middle, high)
        offset = self.offset((self.lane & 7) + lower * 8, right, across * 2)
        transpose = ".trans" if operand == "transposed b" else ""
        cu.ptx(
            f"ldmatrix.sync.aligned.m8n8.x4{transpose}.shared.b16",
            *(fragment[i] for i in range(4)),
            tile.address(offset + down * (16 * self.pitch)),
        )

    def _multiply_add(self, sums: Array, n: Expr, left: Array, right: Array) -> None:
        """Add a product to the `n`th 16 columns of `sums`."""
        kind = cu.PTX_HALVES[self.dtype]
        with cu.each(self.thread_rows // 2, 2) as (slab, half):
            cells = [sums[2 * slab + r, 4 * n + 2 * half + c] for r in (0, 1) for c in (0, 1)]
            operands = *(left[slab, i] for i in range(4)), right[2 * half], right[2 * half + 1]
            instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
            cu.ptx(instruction, *cells, *operands, *cells)


class PlainCores(Cores):
    """float32, with ordinary fused multiply-adds on a small tile of registers."""

    lanes, run, heights, column_step = 8, 4, (16, 32, 64, 128), 8

    def column(self, c: Expr) -> Expr:
        return c * self.lanes + self._member

    def multiplier(self, own: Array, hold: bool) -> Callable[[Array], Array]:
        return lambda visited: self._multiply(
            functools.partial(self._grain, own),
            functools.partial(self._grain, visited),
            self.size // self.grain,
        )

    def multiply_in_place(self, own: Rows, rows: Places, visited: Rows, columns: Places) -> Array:
        def grain(tensor: Rows, places: Places, row: Expr, number: Expr) -> list[Expr]:
            words = tensor.at(places(row), number * self.grain).words(0).load_vector(0, 4)
            return cu.unpack(words, self.dtype)

        return self._multiply(
            functools.partial(grain, own, rows),
            functools.partial(grain, visited, columns),
            cu.div(own.size, self.grain),
        )

    def _multiply(self, own: _Grains, visited: _Grains, count: Expr) -> Array:
        scores = self.accumulator(self.columns)
        with cu.loop(0, count, unroll=2) as grain:
            left = cu.registers((self.thread_rows, self.grain), "float32", name="a")
            with cu.unrolled(self.thread_rows) as r:
                for i, x in enumerate(own(self.row(r), grain)):
                    left[r, i] = x
            with cu.unrolled(self.thread_columns) as c:
                right = visited(self.column(c), grain)
                with cu.unrolled(self.thread_rows) as r:
                    for i, x in enumerate(right):
                        scores[r, c] += left[r, i] * x
        return scores

    def accumulate(self, sums: Array, weights: Array, visited: Array) -> None:
        # The tile is summed on its own. Added one by one to a total that a dominant key has made
        # large, small terms would be rounded away, and the error grow with length.
        width = sums.shape[1] * self.lanes
        part = self.accumulator(width)
        with cu.loop(0, self.lanes, unroll=1) as holder, cu.unrolled(self.thread_columns) as c:
            column = cu.registers((self.thread_rows,), "float32", name="weight")
            with cu.unrolled(self.thread_rows) as r:
                column[r] = cu.shuffle(weights[r, c], self._group * self.lanes + holder)
            with cu.unrolled(width // self.grain // self.lanes) as n:
                right = self._grain(visited, c * self.lanes + holder, self.column(n))
                with cu.unrolled(self.thread_rows) as r:
                    for i, x in enumerate(right):
                        part[r, n * self.grain + i] += column[r] * x
        with cu.each(self.thread_rows, width // self.lanes) as cell:
            sums[cell] += part[cell]

    def store(self, sums: Array, width: int, own: Array, out: Rows, places: Places) -> None:
        with self.runs(width, out.size, places) as (cells, place, column):
            words = cu.pack([sums[cell] for cell in cells], self.dtype)
            out.at(place, column).words(0).store_vector(0, words)

    def _grain(self, tile: Array, row: Expr, grain: Expr) -> list[Expr]:
        return tile.load_vector(self.offset(row, grain), self.grain)
