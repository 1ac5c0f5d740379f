"""Vector arithmetic for one instruction set."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn._spec.signatures import Signature
from longattn._spec.targets import CpuTarget
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Function, index, local
from longattn.compiler.ir import HALVES, Expr, Where, cast, dtype_of, let, loop, steps, when
from longattn.compiler.isa import elementary
from longattn.compiler.isa.halves import Halves


class Vectors:
    """Full-width vectors of float32 or float64. Loads and stores convert half precision."""

    exp, log, tanh = elementary.exp, elementary.log, elementary.tanh

    def __init__(self, target: CpuTarget, scalar: str = "float32") -> None:
        self.target, self.scalar = target, scalar
        self.lanes = target.vector_bytes // (8 if scalar == "float64" else 4)
        self.dtype = self.of(scalar)
        self._halves, self._half = Halves(target, self.lanes), Halves(target, 1)

    def of(self, scalar: str) -> str:
        """Return the vector type with as many lanes of another scalar type."""
        return f"{scalar}x{self.lanes}"

    def splat(self, value: Expr, scalar: str | None = None) -> Expr:
        """Repeat a scalar in every lane."""
        return cast(value, self.of(scalar or self.scalar))

    def ramp(self, start: Expr = 0) -> Expr:
        """Return start, start + 1, ... as int32."""
        return self.splat(start, "int32") + tirx.Ramp(0, 1, self.lanes)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        """Return a * b + c."""
        if any("x" in dtype_of(x) for x in (a, b, c)):
            a, b, c = (x if "x" in dtype_of(x) else self.splat(x) for x in (a, b, c))
        return T.fma(a, b, c) if self.target.fma else a * b + c

    def rounded_product(self, a: Expr, b: Expr) -> Expr:
        """Return a * b, which is not fused with what follows."""
        return let(a * b)

    def get(self, array: Array, where: Where) -> Expr:
        """Read one element."""
        if array.dtype in HALVES:
            return self._half.widen(array[where], array.dtype)
        return array[where]

    def put(self, array: Array, where: Where, value: Expr) -> None:
        """Write one element."""
        array[where] = self._half.narrow(value, array.dtype) if array.dtype in HALVES else value

    def load(self, array: Array, where: Where, count: Expr | None = None) -> Expr:
        """Read neighbours along the last axis, whose stride must be 1.

        With a `count`, only that many are touched and the other lanes are zero. That is slow
        on most targets, so keep it for the tail of a row.
        """
        span = self._span(array, where)
        if count is None:
            value = array.flat[span]
        else:
            stored = ir.storage_type(array.dtype)
            live = self._first(count)
            value = T.masked_load(self.of(stored), array.flat, span, live)
            value = T.Select(live, value, self.splat(0, stored))
        return self._halves.widen(value, array.dtype) if array.dtype in HALVES else value

    def store(self, array: Array, where: Where, value: Expr, count: Expr | None = None) -> None:
        """Write neighbours along the last axis, as `load` reads them."""
        if array.dtype in HALVES:
            value = self._halves.narrow(value, array.dtype)
        span = self._span(array, where)
        if count is None:
            T.buffer_store(array.flat, value, [span])
        else:
            T.evaluate(T.masked_store(array.flat, value, span, self._first(count)))

    @contextlib.contextmanager
    def each(self, count: Expr) -> Iterator[Expr]:
        """Loop over the first element of each vector that it takes to cover `count`."""
        with loop(steps(count, self.lanes)) as step:
            yield let(step * self.lanes)

    def along(self, size: Expr, body: Callable[[Expr, Expr | None], None]) -> None:
        """Cover a row: `body(column, None)` per whole vector, then `body(column, count)`."""
        self.in_strips(size, 1, lambda columns, count: body(columns[0], count))

    def in_groups(self, count: Expr, group: int, body: Callable[[Expr, int], None]) -> None:
        """Cover `count` vectors with `body(column, vectors)`: whole groups, then halves."""
        groups = let(T.truncdiv(count, group))
        with loop(groups) as step:
            body(let(step * (group * self.lanes)), group)
        if group > 1:
            rest, done = let(count - groups * group), groups * (group * self.lanes)
            self.in_groups(rest, (group + 1) // 2, lambda at, n: body(let(at + done), n))

    def in_strips(
        self, size: Expr, group: int, strip: Callable[[list[Expr], Expr | None], None]
    ) -> None:
        """Cover a row with `strip(first column of each vector, lanes if not all)`."""
        whole, lanes = let(T.truncdiv(size, self.lanes)), self.lanes
        self.in_groups(whole, group, lambda at, n: strip([at + c * lanes for c in range(n)], None))
        with when(whole * lanes < size):
            strip([let(whole * lanes)], let(size - whole * lanes))

    def read_row(self, scratch: Array, row: Array) -> None:
        """Copy a tensor's row, of any stride, into scratch. Zeros fill the last vector."""
        size = row.shape[0]
        whole = let(T.Select(row.strides[0] == 1, T.truncdiv(size, self.lanes), index(0)))
        with loop(whole) as step:
            dense = row.view(0, row.shape, (1,))
            self.store(scratch, step * self.lanes, self.load(dense, step * self.lanes))
        with when(whole * self.lanes < size):
            self.store(scratch, (steps(size, self.lanes) - 1) * self.lanes, self.splat(0))
            with loop(whole * self.lanes, size) as column:
                scratch[column] = self.get(row, column)

    def write_row(self, row: Array, value: Callable[[Expr], Expr]) -> None:
        """Fill a tensor's row, of stride 1, with the vectors `value(column)`."""
        self.along(row.shape[0], lambda at, count: self.store(row, at, value(at), count))

    def fill_row(self, scratch: Array, size: Expr, value: Expr = 0) -> None:
        """Set the whole vectors that cover the first `size` elements in memory."""
        with self.each(size) as at:
            self.store(scratch, at, self.splat(value, ir.compute_type(scratch.dtype)))

    def product(
        self,
        start: Sequence[Sequence[Expr]],
        depth: Expr,
        scalar: Callable[[int, Expr], Expr],
        panel: Callable[[Expr, int], Expr] | Array,
        fma: Callable[[Expr, Expr, Expr], Expr] | None = None,
    ) -> list[list[Expr]]:
        """Return `start[r][c]` plus the sum over `t < depth` of `scalar(r, t) * panel(t, c)`.

        `panel` may be a matrix of those vectors. The sums stay in registers, so
        rows x columns + columns + 1 must not exceed the target's.
        """
        rows, columns = range(len(start)), range(len(start[0]))
        sums = self.registers(start)
        read = panel if callable(panel) else lambda t, c: self.load(panel, (t, c * self.lanes))
        with loop(depth) as t:
            vectors = [let(read(t, c)) for c in columns]
            for r in rows:
                factor = let(self.splat(scalar(r, t)))
                for c in columns:
                    sums[r, c] = (fma or self.fma)(factor, vectors[c], sums[r, c])
        return [[let(sums[r, c]) for c in columns] for r in rows]

    def accumulate(
        self,
        sums: Sequence[Array],
        columns: Sequence[Expr],
        depth: Expr,
        scalar: Callable[[int, Expr], Expr],
        panel: Callable[[Expr, int], Expr],
        decays: Sequence[Expr] = (),
    ) -> None:
        """Add a `product` to some vectors of each row of `sums`.

        With `decays`, its terms are summed on their own and then added to the decayed rows, which
        keeps small terms after a dominant one. Without, they are added one by one.
        """
        start = [[self.load(row, at) for at in columns] for row in sums]
        first = self.zeros(len(sums), len(columns)) if decays else start
        results = self.product(first, depth, scalar, panel)
        for r, row in enumerate(sums):
            for at, old, new in zip(columns, start[r], results[r], strict=True):
                self.store(row, at, self.fma(old, decays[r], new) if decays else new)

    def load_tile(self, source: Array, rows: int, vectors: int) -> list[list[Expr]]:
        """Return a start for `product` from the origin of a matrix."""
        columns = range(0, vectors * self.lanes, self.lanes)
        return [[self.load(source, (r, c)) for c in columns] for r in range(rows)]

    def store_tile(self, target: Array, vectors: Sequence[Sequence[Expr]]) -> None:
        """Write rows of vectors, as `product` returns them, at the origin of a matrix."""
        for r, row in enumerate(vectors):
            for c, vector in enumerate(row):
                self.store(target, (r, c * self.lanes), vector)

    def transpose_matrix(
        self, target: Array, source: Array, rows: Expr, columns: Expr, factor: Expr = None
    ) -> None:
        """Write the transpose of scratch matrix `source`, in whole squares, times `factor`."""
        with self.each(rows) as i, self.each(columns) as j:
            origin = source.moved(i, j)
            square = [self.load(origin, (r, 0)) for r in range(self.lanes)]
            if factor is not None:
                square = [row * self.splat(factor) for row in square]
            square = [[row] for row in self.transpose(square)]
            self.store_tile(target.moved(j, i), square)

    def zeros(self, rows: int, columns: int) -> list[list[Expr]]:
        """Return a start for `product`."""
        return [[self.splat(0)] * columns] * rows

    def reduce(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combine the lanes of one vector into a scalar."""
        return self.first_lane(self.fold(value, combine, 1))

    def fold(self, value: Expr, combine: Callable[[Expr, Expr], Expr], period: int) -> Expr:
        """Give each lane the combination of all lanes that lie a multiple of `period` from it."""
        distance, value = self.lanes // 2, let(value)
        while distance >= period:
            swapped = tirx.Shuffle([value], [lane ^ distance for lane in range(self.lanes)])
            value, distance = let(combine(value, let(swapped))), distance // 2
        return value

    def repeat(self, value: Expr, times: int) -> Expr:
        """Repeat each of the first lanes, until the vector is full."""
        return let(tirx.Shuffle([let(value)], [lane // times for lane in range(self.lanes)]))

    def first_lane(self, value: Expr) -> Expr:
        """Return lane 0 as a scalar."""
        return let(tirx.Shuffle([let(value)], [0]))

    def add_dots(
        self,
        sums: Array,
        left: Sequence[Array],
        right: Sequence[Array],
        size: Expr,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Add to `sums[r, c]`, lane by lane, the products of rows `left[r]` and `right[c]`.

        `meanwhile` runs once for each vector of a row.
        """

        def step(at: Expr, count: Expr | None) -> None:
            meanwhile()
            factors = [let(self.load(row, at, count)) for row in left]
            for c, row in enumerate(right):
                other = let(self.load(row, at, count))
                for r, factor in enumerate(factors):
                    sums[r, c] = self.fma(factor, other, sums[r, c])

        self.along(size, step)

    def dot(self, a: Array, b: Array, size: Expr) -> Expr:
        """Return the dot product of two rows."""
        self.add_dots(total := self.registers(self.zeros(1, 1)), [a], [b], size)
        return self.sum(total[0, 0])

    def registers(self, start: Sequence[Sequence[Expr]]) -> Array:
        """Return a matrix of vectors that holds `start`. Index it with constants."""
        sums = local((len(start), len(start[0])), self.dtype)
        for r, c in itertools.product(*map(range, sums.shape)):
            sums[r, c] = start[r][c]
        return sums

    def sum(self, value: Expr) -> Expr:
        """Add up the lanes of one vector."""
        return self.reduce(value, lambda a, b: a + b)

    def sums(self, values: Sequence[Expr]) -> Expr:
        """Return a vector whose lane `n` is the sum of `values[n]`, given one per lane."""
        values = [let(value) for value in values]
        while len(values) > 1:
            half = len(values) // 2
            pairs = [self.exchange(values[n], values[n + half], half) for n in range(half)]
            values = [let(low + high) for low, high in pairs]
        return values[0]

    def sum_rows(self, totals: Array, vectors: Array, count: Expr) -> None:
        """Add up each of `count` rows of one vector. This runs on to the end of a vector."""
        with self.each(count) as t:
            rows = [self.load(vectors, (t + n, 0)) for n in range(self.lanes)]
            self.store(totals, t, self.sums(rows))

    def transpose(self, values: Sequence[Expr]) -> list[Expr]:
        """Transpose a square of one vector per lane."""
        result = [let(value) for value in values]
        distance = self.lanes // 2
        while distance:
            for n in range(self.lanes):
                if not n & distance:
                    m = n + distance
                    result[n], result[m] = self.exchange(result[n], result[m], distance)
            distance //= 2
        return result

    def exchange(self, a: Expr, b: Expr, distance: int) -> tuple[Expr, Expr]:
        """Swap the odd runs of `distance` lanes in `a` with the even ones in `b`."""
        lanes = range(self.lanes)
        low = [self.lanes + n - distance if n & distance else n for n in lanes]
        high = [self.lanes + n if n & distance else n + distance for n in lanes]
        return let(tirx.Shuffle([a, b], low)), let(tirx.Shuffle([a, b], high))

    def exchange_rows(self, tile: Sequence[Sequence[Expr]], distance: int) -> list[list[Expr]]:
        """`exchange` between the vectors of each even row of a tile and those of the next."""
        rows: list[list[Expr]] = []
        for even, odd in zip(tile[::2], tile[1::2], strict=True):
            pairs = [self.exchange(a, b, distance) for a, b in zip(even, odd, strict=True)]
            rows += map(list, zip(*pairs, strict=True))
        return rows

    def _span(self, array: Array, where: Where) -> Expr:
        *leading, last = where = where if isinstance(where, tuple) else (where,)
        array.position(where)  # It refuses too many indices.
        if len(where) < len(array.strides) and not isinstance(array.strides[0], int):
            raise IndexError(
                f"A vector runs along the last of a tensor's {len(array.strides)} axes, so it "
                f"takes an index for each, got {len(where)}. Add zeros for the start of a row."
            )
        start = array.dense_rows().position(tuple(leading)) + index(last)
        return tirx.Ramp(start, index(1), self.lanes)

    def _first(self, count: Expr) -> Expr:
        return self.ramp() < self.splat(count, "int32")


def generator(signature: Signature) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """Make a CPU generator of `body(arguments, vectors, **tile)`."""

    def generate(
        body: Callable[..., None], name: str, target: CpuTarget, dtype: str, **tile: int
    ) -> Any:
        with Function(name) as function:
            v = Vectors(target, "float64" if dtype == "float64" else "float32")
            body(function.declare(signature, dtype), v, **tile)
        return function.result

    return lambda body: functools.partial(generate, body)
